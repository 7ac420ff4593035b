"""The bearer keys of our own servers, as both ends of a call read them."""

import os


def keys_in(variable: str, fault: type[Exception]) -> list[str]:
    """A server accepts any and a caller sends the first, so they can change a machine at a time."""
    keys = os.environ.get(variable, "").replace(",", " ").split()
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise fault(f"{variable} has characters that an HTTP header cannot carry")
    return keys
