"""Sleep and wake. Memory returns once both sides have let go: first the daemon, which may be copying."""

from collections.abc import Iterable
from concurrent.futures import wait
from contextlib import suppress

from kvd.client.calls import Call
from kvd.client.memories import Memories, Memory
from kvd.protocol.errors import DaemonDeadError, InvalidRequestError, KvdError
from kvd.protocol.layout import require_int
from kvd.protocol.messages import Lookup, Sleep

STAYS_AWAKE = "kvd's own"  # the tag of caches that the library itself is reading or writing


def sleep(memories: Memories, level: int) -> None:
    require_int("level", level, least=1, most=2)
    with memories.changing():
        memories.ordering.drain()
        sleepers = [memory for memory in memories.by_handle.values() if memory.tag != STAYS_AWAKE]
        if not (awake := [memory for memory in sleepers if not memory.arena.asleep]):
            return
        _take_from_daemon(memories, awake)
        try:
            for memory in awake:
                memory.arena.sleep(keep=level == 1)
        except KvdError:
            with suppress(KvdError):
                _wake(memories, awake)
            raise


def wake(memories: Memories, tags: Iterable[str] | None) -> None:
    if isinstance(tags, str):
        raise InvalidRequestError(f"tags must be a list of strings, such as [{tags!r}]")
    wanted = None if tags is None else set(tags)
    with memories.changing():
        asleep = [memory for memory in memories.by_handle.values() if memory.asleep]
        arenas = {memory.arena for memory in asleep if wanted is None or memory.tag in wanted}
        _wake(memories, [memory for memory in asleep if memory.arena in arenas])


def _take_from_daemon(memories: Memories, awake: list[Memory]) -> None:
    channel, handles = memories.channel, {memory.handle for memory in awake}

    def is_transfer(call: Call) -> bool:
        return (call.reads or call.writes) and not handles.isdisjoint(call.handles)

    with channel.lock:
        for memory in awake:
            memory.asleep = True
    if channel.ready:  # Sleep has a socket of its own, and must not pass what was sent before it
        channel.wait_while_ready([channel.submit(Call(Lookup(next(channel.ids), awake[0].handle, []))).end])
    channel.refuse_unsent(is_transfer)
    try:
        channel.submit(Call(Sleep(next(channel.ids), list(handles)))).end.result()
    except DaemonDeadError:
        pass  # no daemon has the memory, and the next is told when it attaches
    except KvdError:
        for memory in awake:
            memory.asleep = False
        raise
    wait([call.freed for call in channel.calls(is_transfer)])


def _wake(memories: Memories, asleep: list[Memory]) -> None:
    """After a failure, those that are not awake yet can be woken again."""
    for memory in asleep:
        memory.arena.wake()
        memories.share(memory)
