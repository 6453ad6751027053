"""Keeps a client attached to whichever daemon is running, and matches results to calls.

A call that was sent ends with its result or with the daemon's process, never by a time-out: a frozen daemon
may wake and go on writing. While it is absent or silent, new calls wait for `patience` seconds, unsent.
One thread receives; futures are completed on it, outside the lock.
"""

import itertools
import os
import select
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import zmq

from kvd.client.calls import Call
from kvd.client.connection import Connection
from kvd.client.heartbeats import Heartbeats
from kvd.client.tally import Tally
from kvd.protocol import limits
from kvd.protocol.errors import (
    AbortedError,
    AsleepError,
    CapacityError,
    DaemonDeadError,
    InvalidRequestError,
    KvdError,
)
from kvd.protocol.messages import Abort, Advance, Free, MemoryRequest, Result, Retell, Welcome
from kvd.protocol.paths import Sockets

_RETRY_SECONDS = 0.05


class Channel:
    def __init__(self, sockets: Sockets, patience: float, reattachments: Callable[[], list[Call]]) -> None:
        """`reattachments` gives the calls that a new daemon must have answered before any other is sent."""
        self.lock = threading.RLock()
        self.ids = itertools.count(1)
        self.tally = Tally()
        self.sockets = sockets
        self._patience = patience
        self._reattachments = reattachments
        self._calls: dict[int, Call] = {}
        self._by_future: dict[Future[Any], Call] = {}
        self._unsent: dict[int, Call] = {}
        self._reattaching: set[int] = set()
        self._connection: Connection | None = None
        self._absence: KvdError | None = DaemonDeadError("the client is attaching")
        self._death: DaemonDeadError | None = None  # why the last daemon went, until another answers
        self.welcome: Welcome | None = None  # of the last daemon
        self._heartbeats = Heartbeats()
        self._closed = False
        self._wake = os.eventfd(0, os.EFD_CLOEXEC)
        self.tried = threading.Event()  # set once the first attempt to attach is over
        self._thread = threading.Thread(target=self._run, name="kvd-client", daemon=True)
        self._thread.start()

    @property
    def ready(self) -> bool:
        return self._absence is None

    @property
    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, call: Call, objection: Callable[[], KvdError | None] = lambda: None) -> Call:
        """`call` may have failed already when this returns. `objection` is asked under the lock."""
        with self.lock:
            refusal = objection() or self._admit(call)
        if refusal:
            call.finish(refusal)
        return call

    def abort(self, future: Future[Any]) -> None:
        with self.lock:
            if not (call := self._by_future.get(future)) or call.aborted:
                return
            call.aborted = True
            if call.request.id not in self._unsent:
                if self._connection:  # else the daemon has just gone, and the call is about to fail
                    self._connection.amend(Abort(call.request.id))
                return
            self._forget(call)
        call.finish(AbortedError("the request was aborted"))

    def amend(self, call: Call, amendment: Advance | Retell) -> None:
        with self.lock:
            if amendment.id in self._unsent:
                call.advances.append(amendment)
            elif self._connection and amendment.id in self._calls:
                self._connection.amend(amendment)

    def abort_and_wait(self, chosen: Callable[[Call], bool]) -> None:
        futures = [call.end for call in self.calls(chosen)]
        for future in futures:
            self.abort(future)
        self.wait_while_ready(futures)

    def calls(self, chosen: Callable[[Call], bool]) -> list[Call]:
        with self.lock:
            return [call for call in self._calls.values() if chosen(call)]

    def refuse_unsent(self, chosen: Callable[[Call], bool]) -> None:
        """Fail those that wait for a daemon, since their cache goes to sleep."""
        self._fail(lambda call: chosen(call) and call.deadline is not None, AsleepError.of_cache())

    def require_ready(self) -> None:
        """For what does not go through this channel: waits for a daemon, as a call would."""
        deadline = time.monotonic() + self._patience
        while not (self.ready or self._closed) and time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)
        if not self.ready:
            raise InvalidRequestError("the client is closed") if self._closed else self._why_absent()

    def wait_while_ready(self, futures: list[Future[Any]]) -> None:
        while self.ready and wait(futures, timeout=0.1).not_done:
            pass

    def close(self) -> None:
        with self.lock:
            if self._closed:
                return
            self._closed = True
            os.eventfd_write(self._wake, 1)
        self._thread.join()
        os.close(self._wake)

    def _admit(self, call: Call) -> KvdError | None:
        connection, request = self._connection, call.request
        most = connection.max_requests if connection else limits.REQUESTS_PER_CLIENT
        if self._closed:
            return InvalidRequestError("the client is closed")
        if len(self._calls) >= most:
            return CapacityError(f"this client has {most:,} unfinished requests already")
        # An arena needs no daemon, so there is no waiting for one. A silent one reads these when it wakes.
        about_arena = isinstance(request, MemoryRequest | Free)
        if connection and (self.ready or about_arena):
            try:
                connection.send(call)
            except TimeoutError:
                return DaemonDeadError("kvd does not read its memory socket")
            self.tally.sent(call)
        elif self._patience and not about_arena:
            call.deadline = time.monotonic() + self._patience
            self._unsent[request.id] = call
        else:
            return self._why_absent()
        self._calls[request.id] = self._by_future[call.end] = call
        return None

    def _why_absent(self) -> KvdError:
        return type(self._absence)(str(self._absence)) if self._absence else DaemonDeadError("kvd is absent")

    def _forget(self, call: Call, result: Result | None = None) -> None:
        del self._calls[call.request.id], self._by_future[call.end]
        if not self._unsent.pop(call.request.id, None):
            self.tally.ended(call, result)

    def _fail(self, chosen: Callable[[Call], bool], error: KvdError | None = None) -> None:
        with self.lock:
            error = error or self._why_absent()
            calls = self.calls(chosen)
            for call in calls:
                if self._connection and call.answer is not call.end and call.deadline is None:
                    self._connection.amend(Abort(call.request.id))
                self._forget(call)
        for call in calls:
            call.finish(error)

    def _fail_overdue(self) -> None:
        if self._unsent:
            now = time.monotonic()
            self._fail(lambda call: call.deadline is not None and call.deadline <= now)

    def _run(self) -> None:
        with zmq.Context() as context:
            while not self._closed:
                try:
                    self._serve(Connection(context, self.sockets))
                except (KvdError, OSError, zmq.ZMQError) as error:
                    self._absence = self._cause(error)
                    self._fail(lambda call: call.deadline is None)
                    self._fail_overdue()
                    self.tried.set()
                    waking = select.poll()
                    waking.register(self._wake, select.POLLIN)
                    waking.poll(_RETRY_SECONDS * 1000)
        # Closing makes the client's own caches private, but not those of others: for them, "done" would lie.
        self._fail(
            lambda call: not call.borrows or call.deadline is not None, AbortedError("the client was closed")
        )
        self.tried.set()

    def _cause(self, error: Exception) -> KvdError:
        """That no daemon can be reached says less than why the last one went."""
        if isinstance(error, KvdError) and not isinstance(error, DaemonDeadError):
            return error  # a daemon refuses this client
        return self._death or DaemonDeadError(str(error))

    def _serve(self, connection: Connection) -> None:
        poller = zmq.Poller()
        for source in (connection.output, connection.health, connection.memory.fileno(), self._wake):
            poller.register(source, zmq.POLLIN)
        try:
            self._attach(connection)
            while not self._closed:
                readable = dict(poller.poll(int(self._heartbeats.seconds_left * 1000) + 1))
                if connection.output in readable:
                    for result in connection.receive_results():
                        self._complete(result)
                elif connection.memory.fileno() in readable:
                    self._complete(*connection.receive_memory())
                if connection.health in readable:
                    connection.receive_pulse()
                    self._heartbeats.answered()
                    self._resume(connection)
                if not self._heartbeats.seconds_left:
                    self._heartbeat(connection)
        except DaemonDeadError as error:
            self._death = error
            raise
        finally:
            with self.lock:
                self._connection = None
                self._absence = self._death or DaemonDeadError("the client is attaching")
            if connection.cut_off and self.calls(lambda call: call.fills_gpu and call.deadline is None):
                connection.daemon.wait_for_exit()
            connection.close()

    def _attach(self, connection: Connection) -> None:
        with self.lock:
            self._connection, self.welcome, self._heartbeats = connection, connection.welcome, Heartbeats()
            self._death = None
            calls = self._reattachments()
            self._reattaching = {call.request.id for call in calls}
            for call in calls:
                self._calls[call.request.id] = self._by_future[call.end] = call
                connection.send(call)
        self._resume(connection)
        self.tried.set()

    def _resume(self, connection: Connection) -> None:
        with self.lock:
            if self._absence and not self._reattaching and not self._heartbeats.silent:
                self._absence = None
                for call in self._unsent.values():
                    call.deadline = None
                    connection.send(call)
                    self.tally.sent(call)
                self._unsent.clear()

    def _heartbeat(self, connection: Connection) -> None:
        if self._heartbeats.beat():
            connection.send_heartbeat()
        if self._heartbeats.silent:
            with self.lock:
                self._absence = DaemonDeadError(f"kvd in {self.sockets.directory} does not answer")
            self._fail(
                lambda call: (
                    call.harmless_to_drop
                    and call.deadline is None
                    and call.request.id not in self._reattaching
                )
            )
        self._fail_overdue()

    def _complete(self, result: Result, fd: int | None = None) -> None:
        with self.lock:
            call = self._calls.get(result.id)
            if call and result.last:
                self._forget(call, result)
            if result.id in self._reattaching and self._connection:
                self._reattaching.remove(result.id)
                if result.failure:  # attached without a cache is not attached: start over
                    raise result.failure.error()
                self._resume(self._connection)
        if not call:
            if fd is not None:
                os.close(fd)
        elif result.parked:
            call.free()
        elif result.changes is not None:
            call.on_changes(result.changes)
        elif not result.last:
            call.answer.set_result(result.value)
        else:
            call.finish(
                result.failure.error() if result.failure else None, result.value if fd is None else fd
            )
