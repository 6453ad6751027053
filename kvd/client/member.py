"""Broadcasts among the workers of one node, through memory and sockets that the daemon has handed out.

1. Each rank begins a broadcast by telling the source that it is ready: it has done with the memory.
2. The source waits for all of them, writes the memory, and tells each. Nobody else writes.
3. Every note names its broadcast. A note out of turn, a silence or a closed socket ends the group for good,
   and a rank that ends it tells the others why. So nobody reads another broadcast's bytes.
"""

import os
import select
import socket
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

import torch

from kvd.client.arguments import checked_timeout
from kvd.client.connection import be_welcomed, receive_memory
from kvd.client.parcel import Parcel, gpu_named, read_parcel
from kvd.memory.host import HostArena
from kvd.protocol import limits
from kvd.protocol.codec import Decoder, encode
from kvd.protocol.errors import CapacityError, DaemonDeadError, InvalidRequestError, KvdError, TransferError
from kvd.protocol.groups import GroupTicket
from kvd.protocol.layout import require_int
from kvd.protocol.messages import Join
from kvd.protocol.paths import Sockets

_LONGEST_POLL_SECONDS = 3600


class _Said(Enum):
    READY = 0
    WRITTEN = 1


_Note = tuple[int, _Said] | str  # of the broadcast with that number, or why the group has ended
_decode_note = Decoder[_Note](_Note)


class Turn(NamedTuple):
    """One rank's part in one broadcast, checked."""

    source: int
    parcel: Parcel | None  # at the source
    values: Mapping[str, Any] | None
    gpu: torch.device
    timeout: float
    copy: bool


class Member:
    """One rank. It takes one turn at a time, and any thread may close it."""

    def __init__(self, sockets: Sockets, ticket: GroupTicket, rank: int, timeout: float) -> None:
        require_int("rank", rank, least=0, most=ticket.size - 1)
        self.rank, self.size = rank, ticket.size
        memory, *fds = _join(sockets, Join(1, ticket, rank), _seconds(timeout))
        others = [other for other in range(ticket.size) if other != rank]
        self._links = {other: socket.socket(fileno=fd) for other, fd in zip(others, fds, strict=True)}
        self._arena = HostArena(memory)
        self._number = 0
        self._busy = threading.Lock()
        self._cause: str | None = None

    def prepare(
        self, values: Mapping[str, Any] | None, source: int, device: str | None, timeout: float, copy: bool
    ) -> Turn:
        """What fails here leaves the group as it was."""
        require_int("src", source, least=0, most=self.size - 1)
        parcel = Parcel(values, self._arena.nbytes) if source == self.rank else None
        if parcel and parcel.lies_in(self._arena):
            raise InvalidRequestError("a tensor that came with copy=False cannot be sent on: clone it first")
        return Turn(source, parcel, values, gpu_named(device), _seconds(timeout), copy)

    def take(self, turn: Turn) -> dict[str, Any]:
        if not self._busy.acquire(blocking=False):
            raise InvalidRequestError("this rank is in a broadcast already")
        try:
            if self._cause:
                raise TransferError(self._cause)
            self._number += 1
            values = self._send(turn, turn.parcel) if turn.parcel else self._receive(turn)
        except BaseException as error:
            self.end(str(error) if isinstance(error, KvdError) else f"rank {self.rank} failed: {error!r}")
            raise
        finally:
            self._busy.release()
        return values

    def end(self, cause: str) -> None:
        """Also wakes a thread that waits in `take`."""
        if not self._cause:
            self._cause = cause
            for rank, link in self._links.items():
                self._tell(rank, cause)
                with suppress(OSError):
                    link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.end(f"rank {self.rank} has left the group")
        with self._busy:
            for link in self._links.values():
                link.close()
            self._arena.detach()  # tensors that were not copied may outlive the group

    def _send(self, turn: Turn, parcel: Parcel) -> dict[str, Any]:
        self._hear(self._links, _Said.READY, turn.timeout)
        parcel.write(self._arena)
        for rank in self._links:
            if not self._tell(rank, (self._number, _Said.WRITTEN)):
                raise TransferError(self._cause or str(self._note_from(rank)))
        return dict(turn.values or {})

    def _receive(self, turn: Turn) -> dict[str, Any]:
        self._tell(turn.source, (self._number, _Said.READY))
        self._hear([turn.source], _Said.WRITTEN, turn.timeout)
        return read_parcel(self._arena, turn.gpu, copy=turn.copy)

    def _tell(self, rank: int, note: _Note) -> bool:
        """False if the rank has gone. Its last note then says why."""
        try:
            self._links[rank].send(encode(note), socket.MSG_NOSIGNAL)
        except OSError:
            return False
        return True

    def _hear(self, ranks: Iterable[int], expected: _Said, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        silent, poller = {self._links[rank].fileno(): rank for rank in ranks}, select.poll()
        for fd in silent:
            poller.register(fd, select.POLLIN)
        while silent:
            left = deadline - time.monotonic()
            if not (readable := poller.poll(1000 * min(max(left, 0), _LONGEST_POLL_SECONDS))) and left <= 0:
                names = ", ".join(map(str, silent.values()))
                raise TransferError(f"rank {names} did not take part in the broadcast within {timeout:g} s")
            for fd, _ in readable:
                poller.unregister(fd)
                note = self._note_from(rank := silent.pop(fd))
                if isinstance(note, str):
                    raise TransferError(self._cause or note)
                if note != (self._number, expected):
                    raise TransferError(f"ranks {rank} and {self.rank} differ on a broadcast's source")

    def _note_from(self, rank: int) -> _Note:
        try:
            data = self._links[rank].recv(limits.SMALL_MESSAGE_BYTES)
        except ConnectionResetError:  # it left a note unread. Its own come after this error.
            return self._note_from(rank)
        return _decode_note(data) if data else f"rank {rank} of the group has died"


def _seconds(timeout: float) -> float:
    if not checked_timeout(timeout):
        raise InvalidRequestError("a group's calls need a timeout")
    return timeout


def _join(sockets: Sockets, request: Join, timeout: float) -> list[int]:
    """On a connection of its own, so that closing it is giving up."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        be_welcomed(connection, sockets)
        connection.settimeout(min(timeout, 2**31))
        try:
            connection.send(encode(request), socket.MSG_NOSIGNAL)
            result, fds = receive_memory(connection, limits.GROUP_RANKS)
        except TimeoutError:
            raise TransferError(
                f"not all of the group's ranks joined on this node within {timeout:g} s"
            ) from None
        except (ConnectionError, EOFError):
            raise DaemonDeadError("kvd's process has ended") from None
    if result.failure:
        raise result.failure.error()
    if len(fds) < request.group.size:
        for fd in fds:
            os.close(fd)
        raise CapacityError("this process may open too few files to join the group")
    return fds
