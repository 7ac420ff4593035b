"""Deleting what is too old to keep. It bypasses the writer, which a full store holds up."""

from time import sleep

import sqlalchemy as sa

from foe_service.core.errors import StoreError
from foe_service.store.database import Store

AT_ONCE = 2000  # rows, since others wait for the lock
PAUSE_S = 0.1  # in which they get it


def delete_before(store: Store, table: sa.Table, time: float) -> None:
    """Delete a table's older rows. Where a full store has no room for that, take fewer at once."""
    (key,), count = table.primary_key, AT_ONCE
    while True:
        old = sa.select(key).where(table.c.time < time).limit(count)
        try:
            with store.writing() as connection:
                deleted = connection.execute(table.delete().where(key.in_(old))).rowcount
        except StoreError:
            if count == 1 or not store.address.file:
                raise
            count = max(count // 8, 1)
            continue
        if count < AT_ONCE:
            store.forget_deleted()
        if deleted < count:
            return
        sleep(PAUSE_S)
