"""Which experts could have been asked about each record."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from foe_service.config.abilities import able_experts
from foe_service.config.loader import Config
from foe_service.core.errors import InputError
from foe_service.data.records import Record
from fuser.arrays import Bools


def able_for(config: Config, records: Sequence[Record]) -> Bools:
    """[rows, calls]: whether each call can take each row's request. The student leaves no gaps."""
    able = np.ones((len(records), len(config.calls)), bool)
    for row, record in enumerate(records):
        with suppress(InputError):  # recorded experts need not say what they support
            if record.options:
                samples = able_experts(config, config.experts, record.options).calls
                able[row] = [name in samples for name in config.calls]
    if config.has_student:
        able[:, -1] = False
    return able
