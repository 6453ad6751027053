"""Which peers this daemon is linked to, and which it may dial. Addresses come from untrusted tickets."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from ipaddress import ip_address

import zmq

from kvd.peer.link import Link
from kvd.peer.settings import PeerSettings
from kvd.protocol import limits
from kvd.protocol.address import Address
from kvd.protocol.errors import CapacityError, DaemonDeadError, HandshakeError, TransferError

# Keyed by boot too: a peer's successor is dialled at once, and a stale ticket cannot harm a live link.
_Key = tuple[Address, str]


class Dialler:
    def __init__(self, context: zmq.SyncContext, settings: PeerSettings) -> None:
        self._context = context
        self._settings = settings
        self._links: dict[_Key, Link] = {}  # the least recently used first
        self._dialling: dict[_Key, asyncio.Task[Link]] = {}
        self._resolver = ThreadPoolExecutor(8, "resolver")

    async def link_to(self, address: Address, boot: str) -> Link:
        key = address, boot
        if (link := self._links.pop(key, None)) and not link.failure:
            self._links[key] = link
            return link
        if key not in self._dialling:
            self._make_room()
            self._dialling[key] = asyncio.create_task(self._dial(address, boot))
            self._dialling[key].add_done_callback(partial(self._dialled, key))
        return await asyncio.shield(self._dialling[key])  # other pulls may be waiting for it

    def linked(self) -> list[str]:
        return [str(link.address) for link in self._links.values() if not link.failure]

    def close(self) -> None:
        self._resolver.shutdown(wait=False, cancel_futures=True)
        for dial in self._dialling.values():
            dial.cancel()
        for link in self._links.values():
            link.close(DaemonDeadError("kvd is stopping"))
            link.join()

    def _make_room(self) -> None:
        if len(self._dialling) >= limits.PEERS:
            raise CapacityError(f"{limits.PEERS} peers are being dialled already")
        self._links = {key: link for key, link in self._links.items() if not link.failure}
        while len(self._links) >= limits.PEERS:
            idle = next((key for key, link in self._links.items() if link.idle), None)
            if idle is None:
                raise CapacityError(f"transfers from {limits.PEERS} peers are under way already")
            self._links.pop(idle).close(TransferError("the link was closed to make room for another"))

    def _dialled(self, key: _Key, dial: asyncio.Task[Link]) -> None:
        del self._dialling[key]
        if not dial.cancelled() and not dial.exception():
            self._links[key] = dial.result()

    async def _dial(self, address: Address, boot: str) -> Link:
        *others, last = await self._allowed_hosts(address)
        for host in others:
            try:
                return await self._open(Address(host, address.port), boot)
            except TransferError:
                continue
        return await self._open(Address(last, address.port), boot)

    async def _open(self, address: Address, boot: str) -> Link:
        link = Link(self._context, self._settings, address)
        await link.open(boot)
        return link

    async def _allowed_hosts(self, address: Address) -> list[str]:
        """Names are resolved here and only here, so that what was checked is what is dialled."""
        resolve = partial(socket.getaddrinfo, address.host, None, type=socket.SOCK_STREAM)
        try:
            async with asyncio.timeout(self._settings.timeout):
                found = await asyncio.get_running_loop().run_in_executor(self._resolver, resolve)
        except (OSError, UnicodeError) as error:
            raise TransferError(f"cannot resolve the peer {address}: {error!r}") from None
        hosts = list(dict.fromkeys(str(info[4][0]) for info in found))
        allow = self._settings.allow
        if allowed := [host for host in hosts if any(ip_address(host) in network for network in allow)]:
            return allowed
        raise HandshakeError(f"the ticket names {address} ({', '.join(hosts)}), which peer.allow excludes")
