"""TCP addresses, written HOST:PORT, with an IPv6 host in brackets."""

import re
from typing import NamedTuple

from kvd.protocol.errors import InvalidRequestError

_ADDRESS = re.compile(
    r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]{2,45})\]|(?P<name>[\w.-]{1,253})):(?P<port>[0-9]{1,5})", re.ASCII
)


class Address(NamedTuple):
    """Where a daemon's control link listens."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _ADDRESS.fullmatch(text)
        # The highest port is out, since the lanes use the next one up.
        if not match or not 0 < int(match["port"]) < 65535:
            raise InvalidRequestError(
                f"{text[:300]!r} is not an address; write HOST:PORT or [IPV6]:PORT, "
                "with a port from 1 to 65534"
            )
        return cls(match["ipv6"] or match["name"], int(match["port"]))

    @property
    def lanes(self) -> "Address":
        return Address(self.host, self.port + 1)

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"
