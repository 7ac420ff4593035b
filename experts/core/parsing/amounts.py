"""Reading a number, with or without a currency, in the ways that different countries write it."""

import re
from decimal import Decimal
from typing import NamedTuple

_CODES = {"USD": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "CNY": "¥", "INR": "₹", "RUB": "₽"}
_CODES |= {"KRW": "₩", "US$": "$", "円": "¥", "元": "¥", "원": "₩", "\uffe5": "¥"}
_CURRENCY = "|".join([*map(re.escape, _CODES), "[$€£¥₹₽₩]", r"R\$", "CHF", "zł", "kr"])
_WITHOUT_COMMAS = ("", "円", "元", "원")  # any other sign after a number hints at a decimal comma
_AMOUNT = re.compile(
    rf"(?P<sign>[-+]?)\\?(?:(?P<before>{_CURRENCY})\s?)?"
    rf"(?P<digits>[-+]?[\d.](?:[-\deE.,'\u2019\s]*\d)?)\s?(?P<after>{_CURRENCY})?"
)
_GROUPED = r"[1-9]\d{{0,2}}(?:{}\d{{3}})+".format
_COMMAS, _POINTS, _GAPS = _GROUPED(","), _GROUPED(r"\."), _GROUPED(r"[\s'\u2019]")
_WITH_POINT = re.compile(rf"[-+]?(?:(?:{_COMMAS}|\d+)(?:\.\d+)?|\.\d+)(?:[eE]-\d{{1,3}})?")
_MONEY_WITH_POINT = re.compile(rf"[-+]?{_GAPS}(?:\.\d\d)?")
_WITH_COMMA = re.compile(rf"[-+]?{_POINTS},\d+")
_MONEY_WITH_COMMA = re.compile(rf"[-+]?(?:{_POINTS}|(?:{_GAPS}|\d+),\d\d?)")
_TWO_WAYS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")  # a fraction, or thousands
# Full-width forms and Arabic marks, a character for a character.
_PLAIN = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | str.maketrans(
    "\u2212\u066b\u066c", "-.,"
)


class Amount(NamedTuple):
    """A number, and the sign of its currency if it has one."""

    number: Decimal
    currency: str | None


def narrow(text: str) -> str:
    return text.translate(_PLAIN)


def amount_of(text: str, is_copied: bool = False) -> Amount | None:
    """Read a text that is one number. Return None where it could be either of two.

    A bare number is read as in English, unless it `is_copied` from a document of any country.
    """
    if not (found := _AMOUNT.fullmatch(narrow(text))) or (found["before"] and found["after"]):
        return None
    currency, digits = found["before"] or found["after"], found["sign"] + found["digits"]
    may_have_comma = (found["after"] or "") not in _WITHOUT_COMMAS
    if (plain := _plain(digits, bool(currency) or is_copied, may_have_comma)) is None:
        return None
    return Amount(Decimal(plain), _CODES.get(currency, currency))


def _plain(digits: str, is_money: bool, may_have_comma: bool) -> str | None:
    """Return the digits with no separators, and with a point for the decimal mark."""
    if (doubt := _TWO_WAYS.fullmatch(digits)) and (is_money if doubt[1] == "." else may_have_comma):
        return None
    if _WITH_POINT.fullmatch(digits) or (is_money and _MONEY_WITH_POINT.fullmatch(digits)):
        return re.sub(r"[,\s'\u2019]", "", digits)
    if _WITH_COMMA.fullmatch(digits) or (is_money and _MONEY_WITH_COMMA.fullmatch(digits)):
        return re.sub(r"[.\s'\u2019]", "", digits).replace(",", ".")
    return None
