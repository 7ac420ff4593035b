"""Reading labels and sets of labels. Classes are matched by name, never by position."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from unicodedata import normalize

from experts.core.errors import SetupError
from experts.core.parsing import words
from experts.core.parsing.answers import bare, final_answer, json_in
from experts.core.types import Output, as_name

_FIX = "add it to `labels`, or to the `label_map` of the expert that gives it"

NAMED_FROM = 0.5  # the probability at which an output without `labels` names a label
_BETWEEN = re.compile("[,;|\n、\uff0c\uff1b\uff5c\u060c\u061b]")
_AND = re.compile(words.AND)
_LEAD_IN = re.compile(
    rf"(?im)^[ \t*]*+(?:{words.LABELS})\** ?[:\uff1a]|^ *(?:(?:[-•]|\d+[.)]) +|・|\d+、(?!\d))"
)


def _spelling(label: str) -> str:
    """Normalise a label, so that `Positive ` equals `positive`, and `1.0` and `+1` equal `1`."""
    label = normalize("NFC", label).strip().casefold()  # macOS stores accents apart in folder names
    label = re.sub(r"^\+(?=\d)", "", re.sub(r"^\u2212(?=\d)", "-", label))
    if "." in label:
        with suppress(ValueError):
            return str(as_name(float(label)))
    return label


class Labels:
    """Turns the labels of one source (an expert, or the targets) into the configured ones."""

    def __init__(self, labels: Sequence[str], label_map: Mapping[str, str] | None = None) -> None:
        self.names = labels
        mapped = label_map or {}
        # What the source calls them: its own names, and the labels that it has no name for.
        unmapped = (name for name in labels if name not in mapped.values())
        self.spellings = list(dict.fromkeys([*mapped, *unmapped]))
        self._exact = {label: label for label in labels} | dict(label_map or {})
        self._loose: dict[str, set[str]] = defaultdict(set)
        for theirs, ours in self._exact.items():
            self._loose[_spelling(theirs)].add(ours)

    def find(self, label: str) -> str | None:
        if label in self._exact:
            return self._exact[label]
        matches = self._loose.get(_spelling(label), set())
        return next(iter(matches)) if len(matches) == 1 else None

    def match(self, label: str, fix: str = _FIX) -> str:
        found = self.find(label)
        if found is not None:
            return found
        known = ", ".join(self.names[:12]) + (", …" if len(self.names) > 12 else "")
        raise SetupError(
            f"the label {label[:80]!r} is not one of the configured labels ({known}); {fix}"
        )

    def opposite(self, label: str) -> str:
        """Name the other of two classes, in a spelling that `label_map` takes to it."""
        others = [name for name in self._exact if self.find(name) != self.find(label)]
        if len(self.names) != 2 or not others:
            raise SetupError("the model gives one score, which needs exactly two `labels`")
        return others[0]

    def align(self, output: Output) -> Output:
        """Put an output in the configured labels. Classes that map to one label are summed."""
        if output.label is not None and (label := self.match(output.label)) != output.label:
            output = replace(output, label=label)
        if output.probs and any(self._exact.get(label) != label for label in output.probs):
            probs: dict[str, float] = defaultdict(float)
            for label, p in output.probs.items():
                probs[self.match(label)] += p
            output = replace(output, probs={label: min(p, 1.0) for label, p in probs.items()})
        return output


def listed(text: str) -> list[str]:
    """Split `cat, dog` into its names."""
    return [piece.strip() for piece in _BETWEEN.split(text) if piece.strip()]


@dataclass(frozen=True)
class LabelSets:
    """The `Parts` of `multilabel`. An answer lists its labels in the config's order."""

    labels: Labels

    def prepare(self, said: Any) -> Any:
        if isinstance(said, list | tuple | set | frozenset):
            return {"labels": list(said)}
        if isinstance(said, Mapping) and said.get("labels") is None:
            probs = said.get("probs")
            if isinstance(probs, Mapping) and not any(probs.values()):
                return {**said, "labels": []}
        return said

    def read(self, output: Output, text: str | None) -> Output | None:
        if output.labels is None and output.probs is None:
            if text is None:
                return None
            found = self._in_text(text)
            if found is None and output.text is None:
                found = self._matched(listed(text))
            derived = output.text is not None
            return replace(output, labels=found, label=None, value=None, derived=derived)
        probs = None
        if output.probs is not None:
            probs = dict[str, float]()
            for theirs, p in output.probs.items():  # of several that map to one, the likeliest
                ours = self.labels.match(theirs)
                probs[ours] = max(p, probs.get(ours, 0))
        if output.labels is None:
            named = self._ordered(label for label, p in (probs or {}).items() if p >= NAMED_FROM)
        else:
            named = self._matched(output.labels)
        return replace(output, labels=named, probs=probs, label=None, value=None)

    def target(self, given: Any) -> list[str]:
        fix = "write targets as those names, or add this one to them"
        given = as_name(given)
        if isinstance(given, str) and given.strip():
            found = self._in_text(given)
            return self._matched(listed(given), fix) if found is None else found
        if isinstance(given, list) and all(isinstance(as_name(name), str) for name in given):
            return self._matched(map(as_name, given), fix)
        raise SetupError(f"expected a list of labels, or [] for none, not {given!r:.80}")

    def whole(self, output: Output) -> list[str] | None:
        return output.labels

    def shortfall(self, outputs: list[Output]) -> None:
        return None

    def likeness(self, one: list[str], other: list[str]) -> float:
        """The Jaccard index."""
        either = {*one, *other}
        return len({*one} & {*other}) / len(either) if either else 1.0

    def _in_text(self, text: str) -> list[str] | None:
        """Read a text that is all labels, or else None: "no cat" names none, "dgo" may."""
        find = self.labels.find
        if label := find(text) or find(bare(text)):
            return [label]
        said = json_in(text)
        if said is None:
            text = _LEAD_IN.sub("", final_answer(text)[1]).strip()
            if self._is_none(text):
                return []
            said = listed(text[1:-1] if text[:1] + text[-1:] == "[]" else text) or None
        said = said.get("labels") if isinstance(said, dict) else said
        if not isinstance(said, list):
            return None
        found = [label for name in said for label in self._named_by(str(as_name(name)))]
        return None if None in found else self._ordered(filter(None, found))

    def _named_by(self, name: str) -> list[str | None]:
        """Find the label of one item of a list, or those of "cat and dog"."""
        if label := self.labels.find(name) or self.labels.find(bare(name)):
            return [label]
        return [self.labels.find(bare(piece)) for piece in _AND.split(name) if piece] or [None]

    def _matched(self, names: Iterable[str], *fix: str) -> list[str]:
        names = list(names)
        if len(names) == 1 and self._is_none(names[0]):
            return []
        return self._ordered(self.labels.match(name, *fix) for name in names)

    def _is_none(self, text: str) -> bool:
        return bare(text).casefold() in words.NONE_OF_THEM and not self.labels.find(bare(text))

    def _ordered(self, labels: Iterable[str]) -> list[str]:
        named = set(labels)
        return [label for label in self.labels.names if label in named]
