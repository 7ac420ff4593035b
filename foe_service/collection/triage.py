"""Gathering the evidence on one expert's failures in `foe collect`. It does no I/O.

A stored null is never asked about again. So an input is blamed only if it failed alone, the expert
then answered another, and `blames_input` agrees. An error that once passed by itself blames nobody.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from experts.core.errors import Failure, Fault
from foe_service.collection.table import Cell
from foe_service.pool.blame import blames_input, can_blame_input

MAX_TRIES = 3  # for an input whose errors keep changing
MAX_UNPROVEN = 5  # inputs at the end of a run that a probe's different error can convict


@dataclass
class Suspect:
    """An input that has failed."""

    failures: list[Failure]
    started: float | None  # when its last call did; None while it waits to be asked again

    @property
    def last(self) -> Failure:
        return self.failures[-1]

    @property
    def is_to_blame(self) -> bool:
        return blames_input(self.failures, is_final=True)


@dataclass
class Triage:
    """What one expert's failures in this run say."""

    suspects: dict[Cell, Suspect] = field(default_factory=dict)
    streak: int = 0  # failures since its last answer
    _blamed: dict[Cell, Failure] = field(default_factory=dict)
    _passing: set[str] = field(default_factory=set)  # the errors that asking again got past

    def failed(self, cell: Cell, failure: Failure, started: float) -> None:
        self.streak += 1
        before = self.suspects.pop(cell, Suspect([], None))
        suspect = Suspect([*before.failures, failure], started)
        has_hope = suspect.is_to_blame or len(suspect.failures) < MAX_TRIES
        if can_blame_input(failure) and has_hope:
            self.suspects[cell] = suspect

    def answered(self, cell: Cell | None, started: float) -> list[Cell]:
        """Note an answer to a call that began then, and return the inputs to ask about again."""
        self.streak = 0
        if cell in self.suspects:
            self._passing.add(self.suspects.pop(cell).last.signature)
        return self._judge(lambda suspect: (suspect.started or math.inf) <= started)

    def probe_failed(self, failure: Failure) -> list[Cell]:
        """Note a failed probe, and return the inputs to ask about again.

        An expert may not take the probe's sort of input. Failing it in another way than it failed
        the last few rows still shows that its errors depend on the input.
        """
        inputs = {cell.key for cell in self.suspects}
        if not can_blame_input(failure) or failure.is_our_check or len(inputs) > MAX_UNPROVEN:
            return []

        def differs(suspect: Suspect) -> bool:
            is_likely = suspect.is_to_blame or suspect.last.fault is Fault.INPUT
            return is_likely and suspect.last.signature != failure.signature

        return self._judge(differs)

    @property
    def blamed(self) -> set[Cell]:
        each = self._blamed.items()
        return {cell for cell, failure in each if failure.signature not in self._passing}

    def _judge(self, has_evidence: Callable[[Suspect], bool]) -> list[Cell]:
        """Judge the suspects since whose failure the expert has worked. Returns those undecided."""
        undecided = []
        for cell, suspect in list(self.suspects.items()):
            if not has_evidence(suspect):
                continue
            if suspect.is_to_blame:
                self._blamed[cell] = self.suspects.pop(cell).last
            else:
                suspect.started = None
                undecided.append(cell)
        return undecided
