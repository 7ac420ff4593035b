"""The histories of conversations, which processes share for a day."""

from collections.abc import Collection

import sqlalchemy as sa

from foe_service.store.schema import histories

_FIND = sa.select(histories.c.digest, histories.c.history).where(
    histories.c.digest.in_(sa.bindparam("digests", expanding=True))
)


def find_histories(digests: Collection[str], connection: sa.Connection) -> dict[str, str]:
    return {
        row.digest: row.history for row in connection.execute(_FIND, {"digests": list(digests)})
    }
