"""What reading needs of a task whose answers have several parts, such as labels or fields."""

from typing import Any, Protocol

from experts.core.types import Output


class Parts(Protocol):
    """Reads and compares such answers. An answer is plain JSON."""

    def prepare(self, said: Any) -> Any:
        """What a file or a function gives, with any short form spelt out as an output's keys."""
        ...

    def read(self, output: Output, text: str | None) -> Output | None:
        """The output, parsed. `text` is the part of its words that holds the answer.

        None if it says nothing that this task could read.
        """
        ...

    def target(self, given: Any) -> Any:
        """A right answer. Raises SetupError if it cannot be one."""
        ...

    def whole(self, output: Output) -> Any:
        """The answer of someone who takes a parsed output's word. None if it is not enough."""
        ...

    def shortfall(self, outputs: list[Output]) -> str | None:
        """Why these usable outputs make no answer between them, if they make none."""
        ...

    def likeness(self, one: Any, other: Any) -> float:
        """The quality of one answer if the other is right, from 0 to 1."""
        ...
