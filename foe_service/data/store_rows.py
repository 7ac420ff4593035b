"""A store's requests as rows."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from foe_service.core.errors import InputError
from foe_service.store.address import Address

log = logging.getLogger(__name__)

MAX_ROWS = 50_000  # beyond this, older traffic adds little and fills memory


def stored_rows(
    address: Address, route: str | None, audited_only: bool, most: int | None = MAX_ROWS
) -> Iterator[tuple[int, Any]]:
    """Yield the newest `most` of one route. Only with no such bound may routes be mixed."""
    from foe_service.store.accounts import check_route
    from foe_service.store.database import Store
    from foe_service.store.requests import count_requests, read_requests

    what = "audited requests" if audited_only else "requests"
    with Store.open(address) as store:
        with store.reading() as connection:
            check_route(connection, address.name, route, alone=most is not None)
        count = partial(count_requests, store, route)
        if most is not None and (kept := count(audited_only)) > most:
            log.warning("Only the newest %d of the store's %d %s are read", most, kept, what)
        rows = 0
        for row in read_requests(store, route, audited_only, most):
            rows += 1
            yield row
        if bare := count(audited_only, kept=False):
            log.warning("%d %s were served with --no-store-inputs, and are left out", bare, what)
        if not rows and audited_only:
            fix = (
                "Serve with `--audit 0.1`, and without --no-store-inputs"
                if count(False, kept=False) and not count(False)
                else "Serve with `--audit 0.1`, or ask the other experts now with "
                "`foe collect STORE -o records.jsonl`"
            )
            raise InputError(f"{address.name}: holds no audited request to learn from. {fix}")
