"""`foe spend` and `foe export`, which read a store and need no config."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from foe_service.core.constants import DEFAULT_ROUTE
from foe_service.core.errors import InputError
from foe_service.core.files import private, suffix_of, write_json_lines
from foe_service.core.text_table import aligned
from foe_service.data.store_rows import stored_rows
from foe_service.store.accounts import Spend, check_route, read_currency, read_totals
from foe_service.store.address import Address
from foe_service.store.database import Store

log = logging.getLogger(__name__)


def read_spend(address: Address, month: str | None, route: str | None = None) -> Spend:
    if month is not None and not re.fullmatch(r"\d{4}-(0[1-9]|1[0-2])", month):
        raise InputError(f"--month should have the form 2026-12, not {month!r}")
    first, last = (f"{month}-01", f"{month}-31") if month else ("", "9")
    with Store.open(address) as store, store.reading() as connection:
        check_route(connection, address.name, route, alone=False)
        spend = Spend.of(read_totals(connection, first, last, route))
        return replace(spend, currency=read_currency(connection))


def release(address: Address) -> None:
    from foe_service.store.limits import release_abandoned

    with Store.open(address) as store:
        released = release_abandoned(store)
    for key, amount in released.items():
        log.warning(
            "Released %.8g of the key %r; any calls that it was for are not in the spend",
            amount,
            key,
        )
    if not released:
        log.warning("No killed process has left anything reserved")


def spend_table(spend: Spend) -> str:
    own = {"audits": spend.audits} | ({"health probes": spend.probes} if spend.probes else {})
    sections = {
        "By route": spend.routes if spend.routes.keys() - {DEFAULT_ROUTE} else {},
        "By key": spend.keys | own,
        "By expert": spend.experts,
        "Reserved, for calls in flight or in a killed process (see --release)": spend.reserved,
        f"{spend.requests:,} requests" + (f", in {spend.currency}" if spend.currency else ""): {
            "total": spend.total,
            **({"of that, estimated": spend.estimated} if spend.estimated else {}),
            "the reference alone": spend.baseline,
            "saved, net of audits": spend.saved,
        },
    }
    return "\n\n".join(
        f"{title}\n" + aligned([[f"  {name}", f"{amount:,.8g}"] for name, amount in lines.items()])
        for title, lines in sections.items()
        if lines
    )


def export(address: Address, route: str | None, output: Path, audited_only: bool) -> None:
    """A row at a time, so that a store of any size will do."""
    if suffix_of(output) not in (".jsonl", ".ndjson"):
        raise InputError(
            f"{output}: records are exported as JSON Lines; name a .jsonl or .jsonl.gz"
        )
    rows = audited = 0

    def records() -> Iterator[dict[str, Any]]:
        nonlocal rows, audited
        for _, record in stored_rows(address, route, audited_only, most=None):
            rows, audited = rows + 1, audited + record["audited"]
            yield record

    output.parent.mkdir(parents=True, exist_ok=True)
    with private(output):
        write_json_lines(output, records())
    log.info("Wrote %d records to %s, of which %d were audited", rows, output, audited)
