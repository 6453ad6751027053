"""Profiles on demand, in Chrome's trace event format: each transfer, and every thread's sampled stack."""

import asyncio
import os
import sys
import threading
import time
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

import msgspec

from kvd.daemon.journal import Journal
from kvd.protocol.errors import Failure, InvalidRequestError
from kvd.protocol.inspection import Profile, Step

_SAMPLE_SECONDS = 0.002
# A profile that nobody stops must not cost memory or time for ever.
_MOST_BYTES = 32 << 20
_MOST_SECONDS = 600


class Profiler:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._recording: _Recording | None = None

    @property
    def running(self) -> bool:
        return self._recording is not None

    def start(self) -> Profile:
        if self._recording:
            return _refusal("a profile is running already; stop it first")
        self._recording = _Recording()
        self._journal.observers.append(self._recording.add_transfer)
        return Profile()

    async def stop(self) -> Profile:
        if not (recording := self._recording):
            return _refusal("no profile is running; start one first")
        self._recording = None
        self._journal.observers.remove(recording.add_transfer)
        return Profile(await asyncio.to_thread(recording.finish))

    def close(self) -> None:
        if self._recording:
            self._recording.finish()


def _refusal(why: str) -> Profile:
    return Profile(failure=Failure.of(InvalidRequestError(why)))


class _Recording:
    def __init__(self) -> None:
        self._began = time.time()
        self._pid = os.getpid()
        self._events: list[bytes] = []
        self._bytes = 0
        self._stacks: dict[int, list[CodeType]] = {}  # by thread, the outermost frame first
        self._stopped = threading.Event()
        self._add("M", "process_name", self._began, args={"name": "kvd"})
        self._sampler = threading.Thread(target=self._sample_until_stopped, name="profiler", daemon=True)
        self._sampler.start()

    def add_transfer(self, step: Step, _: str) -> None:
        if not self._stopped.is_set():
            # As an async event, since transfers overlap.
            same: dict[str, Any] = {"cat": "transfer", "id2": {"local": hex(len(self._events))}}
            self._add("b", step.operation, step.began, args=step, **same)
            self._add("e", step.operation, step.began + (step.seconds or 0), **same)

    def finish(self) -> bytes:
        self._stopped.set()
        self._sampler.join()
        return b'{"displayTimeUnit":"ms","traceEvents":[\n%b\n]}\n' % b",\n".join(self._events)

    def _add(self, phase: str, name: str, when: float, **fields: Any) -> None:
        microseconds = round(max(0, when - self._began) * 1e6)
        event = {"ph": phase, "name": name, "ts": microseconds, "pid": self._pid, "tid": self._pid} | fields
        self._events.append(encoded := msgspec.json.encode(event))
        self._bytes += len(encoded)

    def _sample_until_stopped(self) -> None:
        while not self._stopped.wait(_SAMPLE_SECONDS):
            self._sample()
            if self._bytes > _MOST_BYTES or time.time() - self._began > _MOST_SECONDS:
                self._add("i", "the profile reached its limit, and ends here", time.time(), s="p")
                self._stopped.set()
        for thread in self._stacks:
            self._move_to(thread, [], time.time())

    def _sample(self) -> None:
        now, frames = time.time(), sys._current_frames()
        stacks = {}
        for thread in threading.enumerate():
            if thread is not self._sampler and thread.ident in frames and thread.native_id:
                stacks[thread.native_id] = _stack_of(frames[thread.ident])
                if thread.native_id not in self._stacks:
                    self._add("M", "thread_name", now, tid=thread.native_id, args={"name": thread.name})
        for id in stacks.keys() | self._stacks.keys():
            self._move_to(id, stacks.get(id, []), now)
        self._stacks = stacks

    def _move_to(self, thread: int, stack: list[CodeType], now: float) -> None:
        """End the calls that the thread has left, and begin those that it has entered."""
        if stack == (before := self._stacks.get(thread, [])):
            return
        shared = 0
        while shared < min(len(before), len(stack)) and before[shared] is stack[shared]:
            shared += 1
        for phase, codes in (("E", before[shared:][::-1]), ("B", stack[shared:])):
            for code in codes:
                self._add(phase, f"{code.co_qualname} ({PurePath(code.co_filename).name})", now, tid=thread)


def _stack_of(frame: FrameType | None) -> list[CodeType]:
    stack = []
    while frame:
        stack.append(frame.f_code)
        frame = frame.f_back
    return stack[::-1]
