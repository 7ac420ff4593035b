"""Where a server is, as one address or one for each replica, and the keys of our own servers."""

import ipaddress
import os
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator


def _as_list(value: Any) -> Any:
    """Commas let one environment variable hold several, and an unset variable stands for none."""
    entries = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(entry, str | None) for entry in entries):
        raise ValueError("should be a URL, or a list of URLs")
    urls = (url.strip() for entry in entries for url in (entry or "").split(","))
    return list(dict.fromkeys(filter(None, urls)))


def _check(urls: tuple[str, ...]) -> tuple[str, ...]:
    # The message leaves the address out, since it may hold a password.
    if not all(map(_is_http, urls)):
        raise ValueError("should be of the form http://127.0.0.1:8080, or several with commas")
    return urls


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        is_whole = bool(host) and parts.port != 0 and len(url.split()) == 1
    except ValueError:
        return False
    return is_whole and parts.scheme in ("http", "https")


def below(url: str, path: str) -> str:
    """The address of a route on a server, whether or not `url` names the route already."""
    parts = urlsplit(url)
    return parts._replace(path=parts.path.rstrip("/").removesuffix(path) + path).geturl()


Urls = Annotated[tuple[str, ...], BeforeValidator(_as_list), AfterValidator(_check)]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def keys_in(variable: str, fault: type[Exception]) -> list[str]:
    """A server accepts any and a caller sends the first, so they can change a machine at a time."""
    keys = os.environ.get(variable, "").replace(",", " ").split()
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise fault(f"{variable} has characters that an HTTP header cannot carry")
    return keys
