"""Which peers this daemon is linked to, and which it may dial. Addresses come from untrusted tickets."""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from ipaddress import ip_address

import zmq

from kvd.peer import opening
from kvd.peer.keys import REREAD_SECONDS
from kvd.peer.link import Link
from kvd.peer.settings import PeerSettings
from kvd.protocol import limits
from kvd.protocol.address import Address
from kvd.protocol.errors import CapacityError, DaemonDeadError, HandshakeError, KvdError, TransferError

_Dial = tuple[Address, str | None]
_MOST_NAMES = 8
_LAST_WORDS_SECONDS = 1  # for a link's unanswered messages to leave before it is closed


class Dialler:
    def __init__(self, context: zmq.SyncContext, settings: PeerSettings) -> None:
        self._context = context
        self._settings = settings
        # By boot: a peer's successor is dialled at once, and a stale ticket cannot harm a live link.
        self._links: dict[str, Link] = {}  # the least recently used first
        self._superseded: list[Link] = []  # by one under a newer key; they finish what they began
        self._superseding: dict[Link, asyncio.Task[None]] = {}
        self._dialling: dict[_Dial, asyncio.Task[Link]] = {}
        self._resolver = ThreadPoolExecutor(8, "resolver")
        self._closed = False

    async def link_to(self, address: Address, boot: str | None) -> Link:
        """With no `boot`, to whichever daemon is at that address."""
        if (link := self._live_link(boot or self._boot_at(address))) and address in link.names:
            return link
        key = address, boot
        if self._closed:  # the requests that a stop ends try to release their tickets
            raise DaemonDeadError("kvd is stopping")
        if key not in self._dialling:
            self._make_room()
            self._dialling[key] = asyncio.create_task(self._dial(address, boot))
            self._dialling[key].add_done_callback(partial(self._dialled, key))
        return await asyncio.shield(self._dialling[key])  # other pulls may be waiting for it

    async def follow_keys(self) -> None:
        """The actor that moves each link to the newest key that its peer has too."""
        keys = self._settings.keys
        while True:
            await asyncio.sleep(REREAD_SECONDS)
            for link in self._links.values():  # each by itself, so that a silent peer delays no other
                if not (link.key.name == keys.newest.name or link.failure or link in self._superseding):
                    self._superseding[link] = asyncio.create_task(self._supersede(link))
                    self._superseding[link].add_done_callback(partial(self._superseding.pop, link))
            for link in self._superseded:
                if link.idle and time.monotonic() - link.last_used > _LAST_WORDS_SECONDS:
                    link.close(TransferError("the link was closed for one under a newer key"))
            for link in (*self._links.values(), *self._superseded):
                if link.key.name not in keys.by_name:
                    link.close(HandshakeError(f"the cluster key {link.key.name} has been retired"))
            self._superseded = [link for link in self._superseded if not link.failure]

    def linked(self) -> list[str]:
        return [str(link.address) for link in self._links.values() if not link.failure]

    def close(self) -> None:
        self._closed = True
        self._resolver.shutdown(wait=False, cancel_futures=True)
        for dial in (*self._dialling.values(), *self._superseding.values()):
            dial.cancel()
        for link in (*self._links.values(), *self._superseded):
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

    def _boot_at(self, address: Address) -> str | None:
        links = self._links.values()
        return next((link.boot for link in links if address in link.names and not link.failure), None)

    def _live_link(self, boot: str | None) -> Link | None:
        if boot and (link := self._links.pop(boot, None)) and not link.failure:
            self._links[boot] = link
            return link
        return None

    def _dialled(self, key: _Dial, dial: asyncio.Task[Link]) -> None:
        del self._dialling[key]
        if not dial.cancelled() and not dial.exception() and len(dial.result().names) < _MOST_NAMES:
            dial.result().names.add(key[0])

    async def _dial(self, address: Address, boot: str | None) -> Link:
        """However many ways a ticket finds to spell an address, one boot gets one link."""
        hosts = await self._allowed_hosts(address)
        link = self._live_link(boot) or await self._open_any(hosts, address.port, boot)
        if (first := self._live_link(link.boot)) and first is not link:
            link.close(TransferError("another link to this peer was opened first"))
        return self._links.setdefault(link.boot, link)

    async def _open_any(self, hosts: list[str], port: int, boot: str | None) -> Link:
        for host in hosts[:-1]:
            with suppress(TransferError):
                return await self._open(Address(host, port), boot)
        return await self._open(Address(hosts[-1], port), boot)

    async def _open(self, address: Address, boot: str | None) -> Link:
        link = Link(self._context, self._settings, address, await self._ask(address))
        await link.open(boot)
        return link

    async def _ask(self, address: Address) -> opening.Introduction:
        try:
            async with asyncio.timeout(timeout := self._settings.timeout):
                return await opening.ask(address, self._settings.keys)
        except TimeoutError:
            raise TransferError(f"the peer at {address} did not answer within {timeout:g} s") from None
        except OSError as error:
            raise TransferError(f"cannot connect to the peer at {address}: {error}") from None

    async def _supersede(self, old: Link) -> None:
        with suppress(KvdError):  # the old link serves until the next try
            if (await self._ask(old.address)).key.name == old.key.name:
                return
            new = await self._open(old.address, old.boot)
            new.names = old.names
            if self._links.get(old.boot) is old:
                self._links[old.boot], new = new, old
            self._superseded.append(new)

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
