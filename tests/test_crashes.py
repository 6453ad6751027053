"""Daemons and workers that are killed, frozen, or started in the wrong order."""

import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvd import Client, DaemonDeadError, KvdError, TicketError, TransferError
from tests.support import (
    ALL,
    BIG,
    LAYOUT,
    arena_files,
    eventually,
    fill,
    holds,
    holds_nothing,
    offered,
)


def test_an_offer_outlives_its_worker_and_the_memory_goes_after_the_pull(allocate, worker, daemon, far):
    with worker(daemon) as sender:
        ticket = sender.call("offer", [5, 6], "a")
        os.kill(sender.call("pid"), signal.SIGKILL)
    eventually(lambda: not daemon.status().caches)  # the offer has moved to RAM
    receiver = allocate(far)
    receiver.pull(ticket, [1, 2]).result()
    assert holds(receiver, [1, 2], "a")
    receiver.close()
    eventually(lambda: not arena_files(daemon.process.pid))


def test_offers_outlive_a_worker_that_dies_with_results_on_their_way(allocate, worker, start_node):
    node = start_node()
    receiver = allocate(node)
    for _ in range(3):
        with worker(node) as sender:
            ticket, pid = sender.call("offer", [5], "a"), sender.call("pid")
            node.process.send_signal(signal.SIGSTOP)
            for _ in range(100):
                sender.call("start_pull", ticket, [])  # each will be refused
            os.kill(pid, signal.SIGKILL)
        node.process.send_signal(signal.SIGCONT)
        eventually(lambda: node.status().clients == 1)
        receiver.pull(ticket, [1]).result()
        assert holds(receiver, [1], "a")


def test_a_receiver_killed_mid_pull_frees_both_sides(allocate, worker, relayed):
    nodes = relayed()
    sender = allocate(nodes.sender, BIG)
    ticket = sender.offer(ALL)
    nodes.relay.stop_after(4 << 20)
    with worker(nodes.receiver, BIG) as receiver:
        receiver.call("start_pull", ticket, ALL)
        eventually(lambda: nodes.relay.stopped)
        os.kill(receiver.call("pid"), signal.SIGKILL)
    eventually(lambda: not nodes.receiver.status().clients)
    nodes.relay.resume()
    with pytest.raises(TransferError, match="receiver's pull failed"):
        sender.finished(ticket).result()
    eventually(lambda: not arena_files(nodes.receiver.process.pid))


def test_a_worker_may_start_before_the_daemon(allocate, start_node):
    node = start_node()
    node.stop()
    sender, receiver, impatient = allocate(node, wait=60), allocate(node, wait=60), allocate(node, wait=0.1)
    assert not sender.client.attached
    with pytest.raises(DaemonDeadError, match=f"cannot reach kvd in {node.runtime_dir}"):
        impatient.offer([1])
    with ThreadPoolExecutor() as pool:
        ticket = pool.submit(offered, sender, [1])
        node.start()
        receiver.pull(ticket.result(), [2]).result()
    assert holds(receiver, [2], "a")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_restart_keeps_the_caches_and_ends_the_tickets(allocate, start_node, how):
    node = start_node()
    sender, receiver = allocate(node), allocate(node)
    old = offered(sender, [1])
    assert node.stop(how) == (0 if how == signal.SIGTERM else -how)
    with pytest.raises(DaemonDeadError, match="stopped" if how == signal.SIGTERM else "ended"):
        sender.finished(old).result()
    node.start()
    with pytest.raises(TicketError, match="earlier boot"):
        receiver.pull(old, [2]).result()
    receiver.pull(sender.offer([1]), [2]).result()
    assert holds(receiver, [2], "a")


def test_twenty_kills_under_load_give_right_bytes_or_an_error(allocate, start_node):
    node, stop, delivered = start_node(), threading.Event(), []
    sender, receiver = allocate(node, wait=0.2), allocate(node, wait=0.2)
    descriptors = psutil.Process().num_fds()

    def load(blocks):
        for round in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            try:
                ticket = offered(sender, blocks, f"{blocks}{round}")
            except DaemonDeadError:
                continue
            if error := receiver.pull(ticket, blocks).exception():
                assert isinstance(error, KvdError)
                sender.abort(ticket)
            else:
                assert holds(receiver, blocks, f"{blocks}{round}")
                delivered.append(ticket["shards"][0]["boot"])
            sender.finished(ticket).exception()

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load, [n, n + 8]) for n in range(3)]
        try:
            for kill in range(20):
                node.stop(signal.SIGKILL)
                time.sleep(1.2 if kill % 4 == 0 else 0)  # slower and faster than a heartbeat
                boot = node.start().status().boot
                eventually(lambda boot=boot: boot in delivered[-10:] or any(load.done() for load in loads))
        finally:
            stop.set()
    for load in loads:
        load.result()
    assert len(set(delivered)) >= 20
    eventually(lambda: holds_nothing(node) and psutil.Process().num_fds() <= descriptors)


def test_a_frozen_daemon_keeps_the_loads_under_way_and_is_spared_new_ones(allocate, start_node, device):
    node = start_node()
    sender, receiver = allocate(node, wait=0), allocate(node, wait=0)
    ticket = offered(sender, [1])
    node.process.send_signal(signal.SIGSTOP)
    pull = receiver.pull(ticket, [2])
    receiver.abort(pull)
    with pytest.raises(DaemonDeadError, match="does not answer"):
        sender.offer([3])
    eventually(lambda: not receiver.client.attached)
    with pytest.raises(DaemonDeadError, match="does not answer"):
        receiver.pull(ticket, [4]).result()
    assert not pull.done()
    assert not sender.finished(ticket).done()
    late = sender.client.allocate(LAYOUT, model="m", device=device)

    node.process.send_signal(signal.SIGCONT)
    assert pull.exception() or holds(receiver, [2], "a")
    eventually(lambda: holds_nothing(node) and len(node.status().caches) == 3 and sender.client.attached)
    fill(late, [5], "b")
    eventually(lambda: receiver.client.attached)
    receiver.pull(late.offer([5]), [5]).result()
    assert holds(receiver, [5], "b")


def test_clients_that_come_and_go_leave_nothing_behind(start_node, device):
    node = start_node()
    if device != "cpu":  # the driver keeps descriptors of its own
        with Client(node.runtime_dir) as client:
            fill(client.allocate(LAYOUT, model="m", device=device), [1], "a")
    processes = psutil.Process(node.process.pid), psutil.Process()
    before = [process.num_fds() for process in processes]
    for _ in range(30):
        with Client(node.runtime_dir) as client:
            cache = client.allocate(LAYOUT, model="m", device=device)
            cache.pull(cache.offer([1]), [2]).result()
    eventually(lambda: all(p.num_fds() <= count for p, count in zip(processes, before, strict=True)))
    eventually(lambda: not any("kvd-arena" in mapping.path for mapping in processes[0].memory_maps()))
