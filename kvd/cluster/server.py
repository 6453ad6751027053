"""The directory as it lies in Valkey or Redis.

    kvd:node:ID   "ADDRESS BOOT", for as long as the node renews it
    kvd:DIGEST    a landmark: a sorted set of the last few nodes to publish it, scored by the server's clock

An entry counts only while its node's key is there. So a new id withdraws all that a node has said.
"""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from valkey.asyncio import BlockingConnectionPool, Connection, SSLConnection, Valkey
from valkey.exceptions import ValkeyError

from kvd.protocol.address import Address
from kvd.protocol.errors import ConfigError

FAILURES = ValkeyError, OSError
NODE_SECONDS = 10
ENTRY_SECONDS = 1800
_HOLDERS = 4
_CONNECTIONS = 4
_SILENCE_SECONDS = 2
_NODE = "kvd:node:"
_IS_ENCRYPTED = {"valkey": False, "redis": False, "valkeys": True, "rediss": True}

# The first ARGV[2] keys are held, and the rest no longer.
_PUBLISH = f"""
local now, held = redis.call('TIME')[1], tonumber(ARGV[2])
for n, entry in ipairs(KEYS) do
    if n > held then
        redis.call('ZREM', entry, ARGV[1])
    else
        redis.call('ZADD', entry, now, ARGV[1])
        if redis.call('ZCARD', entry) > {_HOLDERS} then
            local spare  -- a node that is gone, else the one that published longest ago
            for _, id in ipairs(redis.call('ZRANGE', entry, 0, -1)) do
                local gone = redis.call('EXISTS', '{_NODE}' .. id) == 0
                if id ~= ARGV[1] and (gone or not spare) then spare = id end
            end
            redis.call('ZREM', entry, spare)
        end
        redis.call('EXPIRE', entry, {ENTRY_SECONDS})
    end
end
"""
# The first key that a live node other than ARGV[1] holds, and all such nodes.
_FIND = f"""
for n, entry in ipairs(KEYS) do
    local found = {{n - 1}}
    for _, id in ipairs(redis.call('ZRANGE', entry, 0, {_HOLDERS - 1})) do
        local node = redis.call('GET', '{_NODE}' .. id)
        if node and node ~= ARGV[1] then table.insert(found, node) end
    end
    if #found > 1 then return found end
end
return {{}}
"""


@dataclass(frozen=True)
class Location:
    address: Address
    encrypted: bool
    database: int
    user: str | None
    password: str | None = field(repr=False)
    ca_file: str | None

    @classmethod
    def parse(cls, url: str, password: str | None = None, ca_file: str | None = None) -> "Location":
        """No error quotes the URL, which may hold a password."""
        try:
            parts = urlsplit(url)
            if not parts.hostname or parts.query or parts.fragment or not re.fullmatch(r"/?\d*", parts.path):
                raise ValueError
            parts.hostname.encode("idna")
            address, encrypted = Address(parts.hostname, parts.port or 6379), _IS_ENCRYPTED[parts.scheme]
        except (ValueError, KeyError):
            raise ConfigError(
                'cluster.directory: write "valkey://[USER[:PASSWORD]@]HOST[:PORT][/DATABASE]", '
                'or "valkeys://..." for TLS. Percent-encode any / ? # in a password'
            ) from None
        if ca_file and not encrypted:
            raise ConfigError('cluster.ca_file is for TLS: begin cluster.directory with "valkeys://"')
        user, password = unquote(parts.username or ""), password or unquote(parts.password or "")
        return cls(address, encrypted, int(parts.path[1:] or 0), user or None, password or None, ca_file)


class Server:
    """Every call may raise one of FAILURES."""

    def __init__(self, location: Location) -> None:
        self._password = location.password
        options: dict[str, Any] = {"connection_class": Connection}
        if location.encrypted:
            options = {
                "connection_class": SSLConnection,
                "ssl_ca_certs": location.ca_file,
                "ssl_check_hostname": True,
            }
        pool = BlockingConnectionPool(
            max_connections=_CONNECTIONS,
            timeout=_SILENCE_SECONDS,
            host=location.address.host,
            port=location.address.port,
            db=location.database,
            username=location.user,
            password=location.password,
            socket_timeout=_SILENCE_SECONDS,
            socket_connect_timeout=_SILENCE_SECONDS,
            **options,
        )
        self._client = Valkey.from_pool(pool)
        self._publish = self._client.register_script(_PUBLISH)
        self._find = self._client.register_script(_FIND)

    async def renew(self, id: str, node: str) -> bool:
        """Whether the server still knew this id."""
        return await self._client.set(_NODE + id, node, ex=NODE_SECONDS, get=True) is not None

    async def withdraw(self, id: str) -> None:
        await self._client.delete(_NODE + id)

    async def publish(self, id: str, held: list[bytes], gone: list[bytes]) -> None:
        await self._publish([*held, *gone], [id, len(held)])

    async def find(self, entries: list[bytes], but: str) -> tuple[int, list[bytes]]:
        """The position of the first entry that other nodes hold, and those nodes."""
        position, *nodes = await self._find(entries, [but]) or [0]
        return position, nodes

    def explain(self, error: BaseException) -> str:
        """A server may quote the command that it refuses."""
        text = str(error) or type(error).__name__
        return (text.replace(self._password, "***") if self._password else text)[:300]

    async def close(self) -> None:
        await self._client.aclose()
