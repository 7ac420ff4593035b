"""Where a store is. This module loads no database library, so that any path can be checked."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import quote

from foe_service.core.errors import InputError

SUFFIXES = (".db", ".sqlite", ".sqlite3")

_URL = re.compile(r"(\w[\w+]+)://(.*)", re.DOTALL)
_HOST = r"(?:\[[^]]*\]|[^@/?:,]*)(?::\d*)?"
_USER_AND_PLACE = re.compile(
    rf"(?:(?P<user>.*?)@)??(?P<place>{_HOST}(?:,{_HOST})*(?:/[^@/?]*)?(?:\?\w+=.*)?)", re.DOTALL
)
URL_FORM = "postgresql://USER:PASSWORD@HOST:PORT/DATABASE"


def is_store(location: str | os.PathLike[str]) -> bool:
    text = os.fspath(location)
    return bool(_URL.match(text)) or text.lower().endswith(SUFFIXES)


@dataclass(frozen=True)
class Address:
    """A SQLite file, or a PostgreSQL URL. The `url` may hold a password, and is never shown."""

    name: str
    url: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, location: str | os.PathLike[str]) -> Self:
        text = os.fspath(location)
        found = _URL.match(text)
        if not found:
            return cls._of_file(text)
        scheme, rest = found.groups()
        if scheme == "sqlite":
            return cls._of_file(rest.removeprefix("/"))
        if scheme not in ("postgres", "postgresql", "postgresql+psycopg"):
            raise InputError(
                f"{scheme}:// is not supported: name a file, or a store at postgresql://…"
            )
        # People paste a password as it is, though a URL should have its @, / and ? escaped.
        parts = _USER_AND_PLACE.fullmatch(rest)
        if parts is None:
            raise InputError(f"the store's URL should have the form {URL_FORM}")
        user, after = parts["user"] or "", parts["place"]
        url = f"postgresql://{quote(user, safe=':%')}{'@' * bool(user)}{after}"
        return cls(f"postgresql:{after.partition('?')[0]}", url)

    @classmethod
    def _of_file(cls, name: str) -> Self:
        # To SQLite the first two mean a database of each connection's own, which keeps nothing.
        if name in ("", ":memory:") or "password=" in name:
            raise InputError("a store is a file such as foe.db, or a URL postgresql://…")
        return cls(name)

    @property
    def argument(self) -> str:
        """What names it in a command, without its password or other parameters."""
        if self.url is None:
            return self.name
        user = re.match(r"postgresql://([^:@]*)(?::[^@]*)?@", self.url.partition("?")[0])
        return f"postgresql://{user[1] + '@' if user else ''}{self.name.partition(':')[2]}"

    @property
    def file(self) -> Path | None:
        return None if self.url else Path(self.name)
