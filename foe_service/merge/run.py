"""`foe merge`: read the recipe and its examples, and hand them to `experts.merging`."""

from collections.abc import Callable, Sequence
from pathlib import Path

from experts.core.errors import SetupError
from experts.merging.methods import METHODS
from experts.merging.recipe import Example
from experts.merging.run import merge, open_sources
from experts.merging.writing import require_replaceable
from foe_service.config.loader import Config
from foe_service.config.settings import Settings
from foe_service.core.errors import InputError
from foe_service.data.records import read_records
from foe_service.data.sources import Source
from foe_service.merge.recipe import RecipeFile, read_recipe


def merge_recipe(
    path: Path, output: Path, examples: Path | None, source: Callable[[Path], Source]
) -> None:
    file = read_recipe(path)
    shared_path = examples or file.examples
    _check_examples(file, shared_path)
    labelled = METHODS[file.recipe.method].examples == "labelled"

    def read(path: Path | None, labels: Sequence[str]) -> list[Example]:
        return _read_examples(source(path), labels, labelled) if path else []

    try:
        require_replaceable(output)  # before anything is downloaded
        sources = open_sources(file.recipe)
        labels = [model.labels for model in sources.models]
        shared = read(shared_path, list(dict.fromkeys(label for own in labels for label in own)))
        each = [own or shared for own in map(read, file.own_examples, labels)]
        merge(file.recipe, sources, output, each, shared)
    except SetupError as error:
        raise InputError(f"{path}: {error}") from error


def _check_examples(file: RecipeFile, shared: Path | None) -> None:
    name, needs = file.recipe.method, METHODS[file.recipe.method].examples
    if needs == "none" and (shared or any(file.own_examples)):
        place = next((place for place in file.document.lines if place[-1] == "examples"), ())
        raise file.document.error(place, f"{name} does not use `examples`")
    if needs in ("inputs", "labelled") and not (shared or all(file.own_examples)):
        what = "labelled examples" if needs == "labelled" else "examples"
        fix = "give `examples: FILE` at the top or for each model, or --examples FILE"
        raise file.document.error(("merge_method",), f"{name} needs {what}: {fix}")


def _read_examples(source: Source, labels: Sequence[str], labelled: bool) -> list[Example]:
    if len(labels) > 1:
        settings = Settings(task="classify", labels=tuple(labels))
    else:
        settings = Settings(task="generate")
    examples = []
    for record in read_records(source, Config(settings, {})):
        record.require_input()
        if labelled and record.target is None:
            raise record.error(f"this row has no `target` to judge by{record.hint('target')}")
        examples.append(Example(record.load_input() or "", record.target))
    if not examples:
        raise InputError(f"{source.path}: there are no examples in it")
    return examples
