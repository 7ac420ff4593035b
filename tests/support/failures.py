"""The sorts of failure that tests tell apart, each a fault and whether it is retried."""

from experts.core.errors import Fault

BAD_INPUT = Fault.INPUT, False
BAD_SETUP = Fault.SETUP, False
DOWN = Fault.OUTAGE, False
BUSY = Fault.OUTAGE, True


def sort_of(failure):
    return failure.fault, failure.retry
