"""The client holds transfers back until its device is ready. Here the test says when that is."""

import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest

from kvd import AbortedError, Client, DaemonDeadError, KvdError
from kvd.client.process import PeerProcess
from kvd.memory.host import HostArena
from kvd.protocol.paths import Sockets
from tests.support import ALL, LAYOUT, eventually, fill, holds, keys_of, loads, offered, save, untouched


class BusyArena(HostArena):
    """Host memory, which the client must order as it does a GPU's."""

    on_host = False
    error = None

    def fence(self):
        def wait_until_idle():
            self.idle.wait()
            if self.error:
                raise self.error

        return None if self.idle.is_set() else wait_until_idle


@pytest.fixture
def busy_on(stack):
    def make(daemon):
        client, arena = stack.enter_context(Client(daemon.runtime_dir)), BusyArena.create(LAYOUT.nbytes)
        arena.idle = threading.Event()
        stack.callback(arena.idle.set)
        cache = client.allocate(LAYOUT, model="m", arena=arena)
        cache.client, cache.arena, cache.finish_kernels = client, arena, arena.idle.set
        return cache

    return make


@pytest.fixture
def busy(daemon, busy_on):
    return busy_on(daemon)


def none_ends(*futures):
    return not wait(futures, timeout=0.3).done


def test_nothing_is_read_before_the_kernels_end_and_no_call_waits_for_them(allocate, far, busy):
    receiver, story = allocate(far), f"busy {id(far)}"
    pushed = receiver.expect([2])
    futures = [receiver.pull(busy.offer([1]), [1]), busy.push(pushed, [1], layers=1)]
    busy.advance(pushed)
    futures.append(busy.save(keys_of(story, 1), [1]))
    assert none_ends(*futures)
    fill(busy, [1], story)
    busy.finish_kernels()
    assert not any(future.exception() for future in futures)
    assert holds(receiver, [1], story) and holds(receiver, [2], story) and loads(busy, story, 1)


def test_nothing_is_written_before_the_kernels_end(allocate, busy):
    sender = allocate()
    save(sender, "early", 1)
    ticket = busy.expect([1])
    futures = [sender.push(ticket, [0]), busy.finished(ticket), busy.pull(sender.offer([0]), [2])]
    futures.append(busy.load(keys_of("early", 1), [3]))
    assert none_ends(*futures) and untouched(busy, ALL)
    busy.finish_kernels()
    assert not any(future.exception() for future in futures)
    assert all(holds(busy, [block], "early") for block in (1, 2, 3))


def test_aborts_and_resets_stay_behind_what_they_undo_and_host_caches_pass(start_store, busy_on):
    busy = busy_on(start_store(8))
    host = busy.client.allocate(LAYOUT, model="m")
    saving, push = busy.save([b"k"], [1]), busy.push(busy.client.meeting("held"), [1])
    busy.abort(push)
    reset = busy.client.reset()
    host.pull(offered(host, [1]), [2]).result()
    assert none_ends(saving, push, reset)
    busy.finish_kernels()
    assert isinstance(push.exception(), AbortedError)
    wait([saving, reset])
    assert busy.lookup([b"k"]) == 0


def test_a_fault_of_the_device_fails_what_waited_for_it(allocate, busy):
    receiver, ticket = allocate(), busy.offer([1])
    pull, saving = receiver.pull(ticket, [1]), busy.save([b"never"], [1])
    busy.arena.error = KvdError("the context is poisoned")
    busy.finish_kernels()
    assert all("poisoned" in str(future.exception()) for future in (busy.finished(ticket), saving))
    assert pull.exception() and not receiver.lookup([b"never"])


@pytest.mark.parametrize("how", ["sleep", "close"])
def test_sleep_and_close_wait_for_what_is_held_back(allocate, busy, how):
    receiver, ticket = allocate(), busy.offer([1])
    with ThreadPoolExecutor() as pool:
        leaving = pool.submit(getattr(busy.client, how))
        assert none_ends(leaving)
        fill(busy, [1], "a")
        busy.finish_kernels()
        leaving.result()
    receiver.pull(ticket, [2]).result()
    assert holds(receiver, [2], "a")


def test_a_killed_daemons_writes_fail_only_once_its_process_is_gone(start_node, busy_on):
    node = start_node()
    busy = busy_on(node)
    busy.finish_kernels()
    filling, exit_codes = busy.finished(busy.expect([1])), []
    filling.add_done_callback(lambda _: exit_codes.append(node.process.poll()))
    node.process.send_signal(signal.SIGKILL)
    assert isinstance(filling.exception(), DaemonDeadError)
    assert eventually(lambda: exit_codes) == [-signal.SIGKILL]


def test_a_process_is_watched_through_its_socket_or_else_given_time(start_node):
    node = start_node()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection, ThreadPoolExecutor() as pool:
        unseen = PeerProcess(connection)  # with no peer, as with one in another namespace, the pid is 0
        connection.connect(str(Sockets(node.runtime_dir).memory))
        with closing(PeerProcess(connection)) as process:
            start, exited = time.monotonic(), pool.submit(process.wait_for_exit)
            unseen.wait_for_exit()
            assert time.monotonic() - start >= 2 and none_ends(exited)
            node.stop(signal.SIGKILL)
            exited.result(10)
