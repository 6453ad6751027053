"""The memory socket: admits clients, passes arenas, and sees a client go.

A client takes the closing of this socket to mean that the daemon will not touch its blocks again. So the
daemon closes it only once that is true.
"""

import asyncio
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import structlog

from kvd.daemon.groups import Groups
from kvd.daemon.requests import Requests
from kvd.daemon.session import Session
from kvd.memory.arena import Arena
from kvd.memory.caches import Caches
from kvd.memory.devices import arena_type, context_on
from kvd.protocol import limits
from kvd.protocol.codec import Decoder, encode, id_of
from kvd.protocol.errors import CapacityError, DaemonDeadError, Failure, InvalidRequestError, KvdError
from kvd.protocol.mailbox import Mailbox
from kvd.protocol.messages import Adopt, Create, Goodbye, Join, MemoryRequest, Result, Sleep, Welcome

log = structlog.get_logger()
_decode_request = Decoder[MemoryRequest](MemoryRequest)


class Sessions:
    def __init__(
        self,
        listener: socket.socket,
        output: Mailbox,
        boot: str,
        address: str | None,
        caches: Caches,
        requests: Requests,
    ) -> None:
        self._listener = listener
        self._output = output
        self._boot = boot
        self._address = address
        self._caches = caches
        self._requests = requests
        self._mapper = ThreadPoolExecutor(1, "mapper")  # one at a time, so that each sees what memory is left
        self._groups = Groups(self._mapper)
        self._serving: dict[Session, asyncio.Task[None]] = {}
        self._goodbye = DaemonDeadError("kvd ended this client's session: it did not read its results")
        self.by_token: dict[bytes, Session] = {}

    async def accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            connection, _ = await loop.sock_accept(self._listener)
            if len(self._serving) >= limits.CLIENTS:
                _part(connection, CapacityError(f"kvd has {limits.CLIENTS} clients already"))
                continue
            session = Session(connection, self._output, self._dismiss)
            self.by_token[session.token] = session
            self._serving[session] = asyncio.create_task(self._serve(session))

    async def close(self, why: str) -> None:
        self._goodbye = DaemonDeadError(why)
        for session in self.by_token.values():
            self._dismiss(session)
        for session in self._serving:  # also the saves of clients that have left
            for task in session.tasks.values():
                task.cancel()
        await asyncio.gather(*self._serving.values(), return_exceptions=True)

    def _dismiss(self, session: Session) -> None:
        if session.token in self.by_token:
            session.listening = False
            self._serving[session].cancel()

    async def _serve(self, session: Session) -> None:
        goodbye: KvdError | None = None
        try:
            session.connection.send(encode(Welcome(session.token, self._boot, self._address)))
            while message := await _receive(session.connection):
                await self._answer(session, *message)
        except ConnectionError:
            pass
        except (asyncio.CancelledError, BlockingIOError):
            goodbye = self._goodbye
        except Exception as error:
            log.warning("client dropped", cause=str(error), exc_info=not isinstance(error, KvdError))
            goodbye = DaemonDeadError(f"kvd ended this client's session: {error}")
        del self.by_token[session.token]
        self._groups.leave(session.connection)
        session.listening = False
        self._mapper.submit(session.gpu_context.close)
        # The offers of a client that left stand. One that is sent away lives on, and will reuse its blocks.
        await self._requests.forget(session, keep_offers=goodbye is None)
        _part(session.connection, goodbye)
        del self._serving[session]

    async def _answer(self, session: Session, data: bytes, fds: list[int]) -> None:
        try:
            request = _decode_request(data)
            if isinstance(request, Create):
                await self._create(session, request)
            elif isinstance(request, Sleep):
                await self._sleep(session, request)
            elif isinstance(request, Join):
                await self._groups.join(session.connection, request)
            else:
                await self._adopt(session, request, fds)
        except KvdError as error:
            if (id := id_of(data)) is None:
                raise
            session.connection.send(encode(Result(id, Failure.of(error))))
        finally:
            for fd in fds:
                os.close(fd)

    async def _create(self, session: Session, request: Create) -> None:
        """The client has it adopted once it knows the layout, just as after a restart."""
        loop = asyncio.get_running_loop()
        arena = await loop.run_in_executor(self._mapper, _make_arena, session, request)
        try:
            socket.send_fds(session.connection, [encode(Result(request.id))], [arena.fd])
        finally:
            self._mapper.submit(arena.close)

    async def _adopt(self, session: Session, request: Adopt, fds: list[int]) -> None:
        _require_room(session, [request.handle])
        if len(fds) != 1:
            raise InvalidRequestError("an arena comes with exactly one descriptor")
        if request.sibling in session.handles and request.sibling in self._caches:
            arena = self._caches[request.sibling].arena
        else:
            loop = asyncio.get_running_loop()
            arena = await loop.run_in_executor(self._mapper, _map_arena, session, request, fds.pop())
        try:
            self._require_no_other_owner(session, [request.handle])
            self._caches.adopt(request.handle, request.spec, arena)
        except KvdError:
            if not self._caches.serves(arena):
                self._mapper.submit(arena.close)
            raise
        session.handles.add(request.handle)
        log.info("cache attached", model=request.spec.model, rank=request.spec.rank, bytes=arena.nbytes)
        session.connection.send(encode(Result(request.id)))

    async def _sleep(self, session: Session, request: Sleep) -> None:
        """A new daemon hears of sleeping caches this way too, so that it can say why it refuses them."""
        _require_room(session, request.handles)
        self._require_no_other_owner(session, request.handles)
        session.handles.update(request.handles)
        self._mapper.submit(session.gpu_context.close)
        await self._requests.sleep(session, request.handles)
        log.info("caches asleep", caches=len(request.handles))
        session.connection.send(encode(Result(request.id)))

    def _require_no_other_owner(self, session: Session, handles: list[str]) -> None:
        """Others may know a handle, to offer its blocks. That must not make it theirs while it sleeps."""
        if any(not other.handles.isdisjoint(handles) for other in self._serving if other is not session):
            raise InvalidRequestError("the cache is not this client's")


def _require_room(session: Session, handles: list[str]) -> None:
    if len(session.handles.union(handles)) > limits.CACHES_PER_CLIENT:
        raise CapacityError(f"this client has {limits.CACHES_PER_CLIENT} caches already")


def _make_arena(session: Session, request: Create) -> Arena:
    """Only the GPU's context waits for the Adopt, so an arena that the client drops is free at once."""
    with session.gpu_context.pop_all():
        arena = arena_type(request.device).create(request.nbytes, request.device)
        session.gpu_context.enter_context(context_on(request.device))
        return arena


def _map_arena(session: Session, request: Adopt, fd: int) -> Arena:
    with session.gpu_context:
        try:
            kind = arena_type(request.device)
        except KvdError:
            os.close(fd)
            raise
        return kind(fd, request.nbytes, request.device)


async def _receive(connection: socket.socket) -> tuple[bytes, list[int]] | None:
    """The next message and its descriptors, or None once the client has gone."""
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(connection.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(connection.fileno())
    data, fds, _, _ = socket.recv_fds(connection, limits.SMALL_MESSAGE_BYTES, 1)
    return (data, fds) if data or fds else None


def _part(connection: socket.socket, goodbye: KvdError | None) -> None:
    with connection, suppress(OSError):
        if goodbye:
            connection.send(encode(Goodbye(Failure.of(goodbye))))
