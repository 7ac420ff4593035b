"""Which experts could have been asked about each record."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from experts.core.drafts import is_draft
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
    columns = list(config.calls)
    for stage in config.stages[1:]:
        for column, call in enumerate(config.calls.values()):
            for draft in config.experts[call.expert].reads if call.expert in stage else ():
                could = zip(records, able[:, columns.index(draft)], strict=True)
                able[:, column] &= [
                    _gives_draft(record, draft, is_able) for record, is_able in could
                ]
    if config.has_student:
        able[:, -1] = False
    return able


def _gives_draft(record: Record, name: str, is_able: bool) -> bool:
    outputs = record.outputs or {}
    return is_draft(outputs[name]) if name in outputs else is_able
