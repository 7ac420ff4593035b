"""Classes align by name, never by position."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from unicodedata import normalize

from experts.core.errors import SetupError
from experts.core.types import Output, as_name

_FIX = "add it to `labels`, or to the `label_map` of the expert that gives it"


def _spelling(label: str) -> str:
    """The form in which `Positive ` equals `positive`, and `1.0` and `+1` equal `1`."""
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
        if (found := self.find(label)) is not None:
            return found
        known = ", ".join(self.names[:12]) + (", …" if len(self.names) > 12 else "")
        raise SetupError(
            f"the label {label[:80]!r} is not one of the configured labels ({known}); {fix}"
        )

    def opposite(self, label: str) -> str:
        """In a spelling that still means the other class once `label_map` has been applied."""
        others = [name for name in self._exact if self.find(name) != self.find(label)]
        if len(self.names) != 2 or not others:
            raise SetupError("the model gives one score, which needs exactly two `labels`")
        return others[0]

    def align(self, output: Output) -> Output:
        """The same output in the configured labels. Classes that map to one label are summed."""
        if output.label is not None and (label := self.match(output.label)) != output.label:
            output = replace(output, label=label)
        if output.probs and any(self._exact.get(label) != label for label in output.probs):
            probs: dict[str, float] = defaultdict(float)
            for label, p in output.probs.items():
                probs[self.match(label)] += p
            output = replace(output, probs={label: min(p, 1.0) for label, p in probs.items()})
        return output
