"""Three ways to read the number that a worked solution arrives at. Equal numbers give equal text."""

import re
from decimal import Decimal

# The minus of "16-3" is no sign.
_NUMBER = r"(?:(?<![\w)])-\$?)?(?:[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"


def last_digits(text: str) -> str | None:
    """SGLang's rule, which loses signs and decimals: -3 reads as 3, 2.50 as 50, and 18.00 as 0."""
    runs: list[str] = re.findall(r"\d+", text.replace(",", ""))
    if not runs:
        return None
    # As in SGLang, leading zeros stay (the 05 of 1.05 is not 5), except that 00 is read as 0.
    return runs[-1] if runs[-1].strip("0") else "0"


def last_number(text: str) -> str | None:
    return _last(_NUMBER, text)


def last_marked_number(text: str) -> str | None:
    """The last number that follows `####`."""
    return _last(rf"####\s*({_NUMBER})", text)


def _last(pattern: str, text: str) -> str | None:
    found = re.findall(pattern, text)
    return f"{Decimal(re.sub('[$,]', '', found[-1])).normalize():f}" if found else None
