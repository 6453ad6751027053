"""Brings a group's ranks together. Once all have come, each gets the group's memory and a socket to every
other rank, and the daemon forgets them: it has no part in a broadcast.
"""

import asyncio
import socket
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from itertools import combinations
from typing import NamedTuple

from kvd.memory.host import HostArena
from kvd.protocol.codec import encode
from kvd.protocol.errors import CapacityError, Failure, InvalidRequestError, TicketError
from kvd.protocol.groups import GroupTicket
from kvd.protocol.messages import Join, Result


class _Member(NamedTuple):
    connection: socket.socket
    request: Join

    def answer(self, fds: list[int], failure: Failure | None = None) -> None:
        with suppress(OSError):  # it has gone, as the others will find
            socket.send_fds(self.connection, [encode(Result(self.request.id, failure))], fds)


class Groups:
    def __init__(self, mapper: Executor) -> None:
        self._mapper = mapper
        self._waiting: dict[GroupTicket, dict[int, _Member]] = {}  # by rank
        self._joins: dict[socket.socket, Join] = {}

    async def join(self, connection: socket.socket, request: Join) -> None:
        ticket = request.group
        if connection in self._joins:
            raise InvalidRequestError("this connection waits for a group already")
        if not 0 <= request.rank < ticket.size:
            raise InvalidRequestError(f"a group of {ticket.size} has no rank {request.rank}")
        members = self._waiting.setdefault(ticket, {})
        if request.rank in members:
            raise TicketError(f"rank {request.rank} of the group is taken")
        members[request.rank], self._joins[connection] = _Member(connection, request), request
        if len(members) == ticket.size:
            complete = [members[rank] for rank in range(ticket.size)]
            for member in complete:
                self.leave(member.connection)
            await self._equip(complete, ticket.max_bytes)

    def leave(self, connection: socket.socket) -> None:
        if request := self._joins.pop(connection, None):
            members = self._waiting[request.group]
            del members[request.rank]
            if not members:
                del self._waiting[request.group]

    async def _equip(self, members: list[_Member], nbytes: int) -> None:
        with ExitStack() as ours:
            try:
                loop = asyncio.get_running_loop()
                arena = await loop.run_in_executor(self._mapper, HostArena.create, nbytes)
                ours.callback(self._mapper.submit, arena.close)
                fds = [[arena.fd] for _ in members]  # then a socket to each other rank, in order
                for pair in combinations(fds, 2):
                    ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                    for own, end in zip(pair, ends, strict=True):
                        own.append(ours.enter_context(end).fileno())
            except (CapacityError, OSError) as error:
                for member in members:
                    member.answer([], Failure.of(CapacityError(f"kvd cannot make the group: {error}")))
                return
            for member, own in zip(members, fds, strict=True):
                member.answer(own)
