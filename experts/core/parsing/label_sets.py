"""Answers that are sets of labels, in which each label has a probability of its own."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from experts.core.errors import SetupError
from experts.core.parsing.answers import bare, final_answer, json_in
from experts.core.parsing.labels import Labels
from experts.core.types import Output, as_name

NAMED_FROM = 0.5  # the probability at which an output without `labels` names a label
_BETWEEN = re.compile(r"[,;|\n]")
_LEAD_IN = re.compile(r"(?im)^[\s*]*(?:labels?|tags?)\**:|^ *(?:[-•]|\d+[.)]) +")


def listed(text: str) -> list[str]:
    """The names in `cat, dog`."""
    return [name for piece in _BETWEEN.split(text) if (name := piece.strip())]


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
        if (named := output.labels) is None:
            named = self._ordered(label for label, p in (probs or {}).items() if p >= NAMED_FROM)
        else:
            named = self._matched(named)
        return replace(output, labels=named, probs=probs, label=None, value=None)

    def target(self, given: Any) -> list[str]:
        fix = "write targets as those names, or add this one to them"
        if isinstance(given := as_name(given), str) and given.strip():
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
        """None unless the text is all labels: "no cat" names none, and "dgo" may mean one."""
        find, said = self.labels.find, json_in(text)
        if label := find(text) or find(bare(text)):
            return [label]
        if said is None:
            text = _LEAD_IN.sub("", final_answer(text)[1]).strip()
            if self._is_none(text):
                return []
            said = listed(text[1:-1] if text[:1] + text[-1:] == "[]" else text) or None
        said = said.get("labels") if isinstance(said, dict) else said
        if not isinstance(said, list):
            return None
        names = [str(as_name(name)) for name in said]
        found = [find(name) or find(bare(name)) or find(_last_of_list(name)) for name in names]
        return None if None in found else self._ordered(filter(None, found))

    def _matched(self, names: Iterable[str], *fix: str) -> list[str]:
        names = list(names)
        if len(names) == 1 and self._is_none(names[0]):
            return []
        return self._ordered(self.labels.match(name, *fix) for name in names)

    def _is_none(self, text: str) -> bool:
        return bare(text).casefold() == "none" and not self.labels.find(bare(text))

    def _ordered(self, labels: Iterable[str]) -> list[str]:
        named = set(labels)
        return [label for label in self.labels.names if label in named]


def _last_of_list(name: str) -> str:
    return bare(name.removeprefix("and "))
