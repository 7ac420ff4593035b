"""An expert's failures. The class says whose fault one seems to be; `faults.py` chooses it."""

import re
from typing import ClassVar, Literal

Fault = Literal["input", "set-up", "outage", "not run"]


class ExpertError(Exception):
    """The expert gave nothing for this input. A subclass puts the fault elsewhere than the input.

    `summary` is in our own words, and is all that a server logs. Words from elsewhere go in
    `detail`, since they may quote the input.
    """

    fault: ClassVar[Fault] = "input"

    def __init__(
        self,
        summary: str,
        unread: bool = False,
        detail: str | None = None,
        certain: bool | None = None,
    ) -> None:
        super().__init__(f"{summary}: {detail}" if detail else summary)
        self.summary = summary
        self.detail = detail
        self.unread = unread  # the model surely never ran, so nothing is owed
        # If not, only whether other inputs succeed can tell. An input is blamed only with proof.
        self.certain = self.fault != "input" if certain is None else certain

    @property
    def may_be_input(self) -> bool:
        return self.fault == "input" or not self.certain

    @property
    def can_blame_input(self) -> bool:
        """A low balance may refuse only the long inputs, and is still not their fault."""
        return self.may_be_input and self.fault != "set-up"

    @property
    def is_our_check(self) -> bool:
        """Our own client refused the input, and sent nothing."""
        return self.fault == "input" and self.certain and self.detail is None

    @property
    def signature(self) -> str:
        """Its words, without the ids and numbers that differ between one error and its like."""
        return self.summary + re.sub(r"\S*\d\S*", "", self.detail or "")


class SetupError(ExpertError):
    """A key, a balance or a setting is wrong, so asking again cannot help until it is mended."""

    fault = "set-up"


class MisfitError(SetupError):
    """The expert answered in a form or with a label that the config has no place for."""

    def __init__(self, detail: str) -> None:
        summary = "its output does not fit the task or the labels"
        super().__init__(summary, detail=detail, certain=False)


class OutageError(ExpertError):
    """The expert cannot answer now. It may answer the same input later."""

    fault: ClassVar[Fault] = "outage"


class LateError(OutageError):
    """The call ran past its time limit, which one slow input is enough to cause."""


class BusyError(OutageError):
    """Its server turned the call away or broke off, and a retry may succeed."""

    def __init__(
        self,
        summary: str,
        wait_s: float | None = None,
        unread: bool = False,
        detail: str | None = None,
        certain: bool | None = None,
    ) -> None:
        super().__init__(summary, unread, detail, certain)
        self.wait_s = wait_s  # as the server asked


class NotRunError(BusyError):
    """A queue of ours was full, or too slow for the call. That says nothing against the expert."""

    fault = "not run"

    def __init__(
        self, summary: str, wait_s: float | None = None, detail: str | None = None
    ) -> None:
        super().__init__(summary, wait_s, True, detail)
