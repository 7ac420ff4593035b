"""Whether a config can serve a bundle, its sentence `encoder` included.

Where it cannot, that is an error. Where it has drifted, that is a warning.
"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from experts.core.errors import SetupError
from experts.core.parsing.schemas import Schema, disallowed
from foe_service.bundle.bundle import Bundle
from foe_service.config.loader import STUDENT, Config
from foe_service.data.judging import judge_fingerprints
from fuser.input_measures import is_same_model

if TYPE_CHECKING:
    from experts.local.sentences import SentenceEncoder

log = logging.getLogger(__name__)


def _differing(one: Schema, other: Schema) -> str | None:
    """A field that differs in more than its description or its place."""
    only_in_one = min(one["properties"].keys() ^ other["properties"].keys(), default=None)
    return only_in_one or disallowed(one, other) or disallowed(other, one)


def check_compatible(bundle: Bundle, config: Config) -> None:
    if bundle.student and STUDENT in config.experts and not config.has_student:
        message = "the bundle has a student of its own by this name; rename yours, or train again"
        raise config.error(("experts", STUDENT), message)
    if not any(expert.name in config.experts for expert in bundle.users_experts):
        raise config.error(
            ("experts",),
            f"the bundle knows the experts {', '.join(bundle.names)}, and the config lists none of "
            "them; pass the config it was trained with, or train again",
        )
    for key in ("task", "answer_pattern", "class_weights"):
        if (given := getattr(config.settings, key)) != (trained := bundle.settings.get(key)):
            message = (
                f"`{key}` is {given!r}, and the bundle was trained with {trained!r}; train again"
            )
            raise config.error((key,), message)
    if differing := set(config.settings.labels) ^ set(bundle.settings["labels"]):
        raise config.error(
            ("labels",),
            f"only one of the config and the bundle has the label {min(differing)!r}; pass the "
            "config it was trained with, or train again",
        )
    schema, known = config.settings.json_schema, bundle.settings.get("json_schema")
    if schema and known and (field := _differing(schema, known)):
        raise config.error(
            ("schema",),
            f"the field {field!r} is not as the bundle was trained with it; pass the config it "
            "was trained with, or train again",
        )
    for name in sorted(config.experts.keys() - bundle.names):
        log.warning(
            "The bundle does not know the expert %s: collect and train again to use it", name
        )
    for expert in bundle.experts:
        spec = config.experts.get(expert.name)
        if spec and set(spec.reads) != set(expert.reads):
            message = f"{expert.name} was trained with `reads: {list(expert.reads)}`; train again"
            raise config.error(("experts", expert.name), message)
        if spec and spec.samples > expert.samples:
            log.warning(
                "The bundle knows only %d of the `samples` of %s: collect and train again",
                *(expert.samples, expert.name),
            )
        if spec and expert.changed(spec.fingerprint):
            log.warning(
                "%s has changed since training: run `foe collect --refresh %s` and train again",
                *(expert.name, expert.name),
            )


def changed_since(bundle: Bundle, config: Config) -> list[str]:
    """Return the experts, and the judge, that are no longer those that its certificates rest on."""
    known = ((expert, config.experts.get(expert.name)) for expert in bundle.experts)
    changed = [expert.name for expert, spec in known if spec and expert.changed(spec.fingerprint)]
    mark, current = bundle.training["judge"], judge_fingerprints(config)
    if mark and current and mark not in current:
        changed.append("the judge")
    return changed


def load_encoder(config: Config) -> "SentenceEncoder | None":
    if config.settings.encoder is None:
        return None
    from experts.local.sentences import load_sentence_encoder

    try:
        return load_sentence_encoder(config.settings.encoder, config.folder)
    except SetupError as error:
        raise config.error(("encoder",), f"encoder: {error}") from error


def encoder_for(bundle: Bundle, config: Config) -> "SentenceEncoder | None":
    """None, and nothing is loaded, unless training chose to read with it."""
    if not (bundle.probes if config.has_student else bundle.input_encoder.probes).size:
        return None
    if (encoder := load_encoder(config)) is None:
        raise config.error(
            (),
            "the bundle reads texts with a sentence encoder, and no config names an `encoder`; "
            "pass the config it was trained with, or train again",
        )
    if not encoder.thread.submit(is_same_model, bundle.probes, encoder).result():
        raise config.error(
            ("encoder",),
            f"the encoder {config.settings.encoder} is not the model that the bundle was trained "
            "with, or has changed since; name that model, or train again",
        )
    return encoder


def name_to_keep(config: Config) -> str | None:
    """A name on the hub means the same everywhere. A folder is left for the config to name."""
    name = config.settings.encoder
    if name is None:
        return None
    from experts.local.loading import source_of

    return None if Path(source_of(name, config.folder)).is_dir() else name
