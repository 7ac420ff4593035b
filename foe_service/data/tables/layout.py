"""What a column's name means: a place in a record, such as `outputs > tweets > label`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Self
from unicodedata import normalize

from experts.core.parsing.fields import Fields
from experts.core.samples import Sample
from experts.core.tasks import TaskKind
from experts.core.types import Output
from foe_service.core.errors import InputError, shorten, suggestion

Place = tuple[str, ...]
Named = Mapping[str, tuple[str, ...]]  # from our key to the user's names for it

COLUMNS = ("input", "target", "id", "domain")
KEYS = ("id", "input", "target", "domain", "outputs", "fingerprints")
JSON = ":json"  # ends the name of a column whose cells hold JSON; alone, it is the whole record
FINGERPRINT = ".fingerprint"
PART = "\0input "  # before the name of each of the input's columns, where it has several
NO_HEADER = "If the file has no header row, name its columns in order, as in --header target,input"

_FIELDS = (*Output.__dataclass_fields__, "failed")


def fold(name: str) -> str:
    """The form in which ` Review  Text` equals `review_text`."""
    parts = normalize("NFKC", name).casefold().split(".")
    return ".".join("_".join(part.split()) for part in parts)


def find(name: str, among: Collection[str]) -> str | None:
    if name in among:
        return name
    matches = [other for other in among if fold(other) == fold(name)]
    return matches[0] if len(matches) == 1 else None


def listing(names: Iterable[str]) -> str:
    shown = list(map(shorten, names))
    return ", ".join(shown[:20]) + (", …" if len(shown) > 20 else "")


def renaming(columns: Named, names: Collection[str]) -> dict[str, str]:
    """From the user's names to our keys. A column that held such a key makes way, and is kept."""
    renamed: dict[str, str] = {}
    for key, wanted in ((key, name) for key, own in columns.items() for name in own):
        if (name := find(wanted, names)) is None:
            raise InputError(
                f"there is no column {wanted!r} for --{key}-column; there are {listing(names)}. "
                + NO_HEADER
            )
        if name in renamed:
            first = "input" if renamed[name].startswith(PART) else renamed[name]
            raise InputError(f"--{first}-column and --{key}-column both name {name!r}")
        renamed[name] = PART + wanted if len(columns[key]) > 1 else key
    for name in names:
        if name not in renamed and fold(name) in columns:
            renamed[name] = f"original_{name}"
            if renamed[name] in names:
                raise InputError(f"the column {name!r} is in the way of --{fold(name)}-column")
    return renamed


class Column(NamedTuple):
    """A column, and where its values go in a record."""

    name: str
    place: Place
    json: bool

    @property
    def ours(self) -> bool:
        return not self.place or self.place[0] in KEYS or self.place[0].startswith(PART)


@dataclass(frozen=True)
class Layout:
    """Tells what each column's name means, and holds what the user has said of the table."""

    task: TaskKind
    experts: Collection[str]  # with their samples
    named: Named
    header: Sequence[str] = ()  # in place of a row of names
    quoting: str | None = None
    fields: Fields | None = None  # for `extract`
    only_labels: bool = False  # of rows that are elsewhere, so it needs no input

    def knowing(self, names: Iterable[str]) -> Self:
        """With the experts that `collect` once asked, though the config may have dropped them."""
        asked = (name.removesuffix(FINGERPRINT) for name in names if name.endswith(FINGERPRINT))
        return replace(self, experts={*self.experts, *asked})

    def recognises(self, name: str) -> bool:
        known = map(fold, chain(["messages"], *self.named.values()))
        return fold(name) in known or self.column(name).ours

    def columns(self, names: Collection[str]) -> list[Column]:
        stems = {name: name.removesuffix(JSON).removesuffix(".image") for name in names}
        stems |= {name: name for name in names if name in chain(*self.named.values())}
        renamed = renaming(self.named, dict.fromkeys(stems.values()))
        return [
            self.column(renamed.get(stem, stem) + name[len(stem) :])._replace(name=name)
            for name, stem in stems.items()
        ]

    def column(self, name: str) -> Column:
        stem = name.strip().removesuffix(JSON)
        return Column(name, self._place(stem) if stem else (), stem != name.strip())

    def _place(self, name: str) -> Place:
        if name.startswith(PART):
            return (name,)
        if fold(name) in (*KEYS, "input.image"):
            return tuple(fold(name).split("."))
        first, _, rest = name.partition(".")
        if fold(first) == "target" and self.fields:
            return ("target", rest.strip())
        if fold(first) == "fingerprints":  # as pandas flattens a record
            return ("fingerprints", rest)
        return self._output(name) or (fold(first) == "outputs" and self._output(rest)) or (name,)

    def _output(self, name: str) -> Place | None:
        parts = name.split(".")
        for cut in range(len(parts), 0, -1):  # names may hold dots, and the longest wins
            if (expert := self._expert(".".join(parts[:cut]))) is None:
                continue
            if cut == len(parts):
                return ("outputs", expert, self.task.field)
            field, label = fold(parts[cut]), parts[cut + 1 :]
            if self.fields and field not in _FIELDS and self.fields.find(".".join(parts[cut:])):
                field, label = "fields", parts[cut:]
            if label and (field == "probs" or (field == "fields" and self.fields)):
                return ("outputs", expert, field, ".".join(label).strip())
            if field == "fingerprint" and not label:
                return ("fingerprints", expert)
            if field in _FIELDS and not label:
                return ("outputs", expert, field)
        return None

    def _expert(self, name: str) -> str | None:
        """Samples beyond those configured are outputs too, as they are in JSON."""
        if (found := self._known(name)) is not None:
            return found
        sample = Sample.named(name.strip())
        expert = self._known(sample.expert) if sample.number > 1 else None
        return expert and Sample(expert, sample.number).name

    def _known(self, name: str) -> str | None:
        return name if name in self.experts else self._folded.get(fold(name))

    @cached_property
    def _folded(self) -> dict[str, str]:
        found = {fold(name): find(fold(name), self.experts) for name in self.experts}
        return {folded: name for folded, name in found.items() if name is not None}

    def near_miss(self, name: str) -> str:
        """A hint, if this column of the user's looks like a misspelt output."""
        known = [f"{expert}.{field}" for expert in self.experts for field in ("", *_FIELDS)]
        stem = fold(name).split(".probs.")[0] + ".probs" * (".probs." in fold(name))
        return suggestion(stem, (other.removesuffix(".") for other in known), cutoff=0.85)


def name_of(place: Place) -> str:
    if place[0] == "fingerprints":
        return place[1] + FINGERPRINT
    return ".".join(place[1:] if place[0] == "outputs" else place)
