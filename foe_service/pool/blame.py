"""The one rule that tells an input's fault from an expert's, for serving and for collecting.

An error's own words are only a first reading. What settles it is whether the expert works on other
inputs. A gateway learns that from other requests and from probes (monitor.py), and `foe collect`
from other rows (collection/triage.py).
"""

from collections.abc import Sequence

from experts.core.errors import Failure, Fault

# A low balance may refuse only the long inputs, and is still not their fault.
_NEVER_THE_INPUT = (Fault.SETUP, Fault.BAD_OUTPUT)


def can_blame_input(failure: Failure) -> bool:
    return failure.may_be_input and failure.fault not in _NEVER_THE_INPUT


def blames_input(failures: Sequence[Failure], is_final: bool) -> bool:
    """Return whether an input caused these failures, given that their expert works on others.

    A verdict `is_final` if the input will never be asked about again. That takes an error that
    names the input, or the same error twice.
    """
    if not failures or not all(map(can_blame_input, failures)):
        return False
    if any(failure.certain for failure in failures):
        return True
    if is_final:
        return len(failures) > 1 and failures[-1].signature == failures[-2].signature
    # A single failure that looks like the expert's may well be, though other inputs succeed.
    return len(failures) > 1 or failures[0].fault is Fault.INPUT
