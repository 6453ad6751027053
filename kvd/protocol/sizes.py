"""Sizes in bytes, as people write them."""

import re
from fractions import Fraction

from kvd.protocol.errors import InvalidRequestError

_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(?:([KMGT])(i?)B?|B?)\s*", re.IGNORECASE | re.ASCII)


def parse_size(size: str | int) -> int:
    if not (match := _SIZE.fullmatch(str(size))):
        raise InvalidRequestError(f'{size!r} is not a size; write one like "512MiB" or "1.5TB"')
    number, prefix, binary = match.groups()
    return int(Fraction(number) * (1024 if binary else 1000) ** (" KMGT".index((prefix or " ").upper())))


def format_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} TiB"
