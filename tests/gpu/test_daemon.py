"""What only a GPU can show of the whole product. The client's own tests run on it too."""

import os
import signal

import pytest
import torch
from msgspec.structs import replace

from kvd import DaemonDeadError, InvalidRequestError, TicketError, TransferError
from tests.support import ALL, BIG, eventually, fill, holds, keys_of, memory_in_use, offered

HUGE = replace(BIG, blocks=2048)  # 2 GiB
SLACK = 64 << 20
A_SECOND_OR_SO = 2 * 10**9  # cycles


@pytest.fixture
def device():
    return "cuda:0"


def test_a_worker_outlives_a_daemon_that_is_killed_while_it_copies(allocate, start_node):
    node = start_node()
    sender, receiver = allocate(node, HUGE), allocate(node, HUGE)
    fill(sender, ALL, "a")
    tickets = [sender.offer(range(64, 2048)[part::8]) for part in range(8)]
    pulls = [receiver.pull(ticket, range(64, 2048)[part::8]) for part, ticket in enumerate(tickets)]
    pulls.append(receiver.finished(receiver.expect([0])))
    node.process.send_signal(signal.SIGKILL)
    assert isinstance(pulls[-1].exception(), DaemonDeadError)
    assert all(isinstance(pull.exception(), DaemonDeadError | None) for pull in pulls)
    for layer in receiver.layers:
        layer.fill_(7)
    node.stop()
    node.start()
    assert holds(sender, ALL, "a") and all((layer == 7).all() for layer in receiver.layers)
    receiver.pull(sender.offer(ALL), ALL).result()
    assert holds(receiver, ALL, "a")


@pytest.mark.parametrize("offer", ["moved to RAM", "without room", "stalled"])
def test_a_killed_workers_gpu_is_free_within_two_seconds(
    allocate, relayed, start_store, worker, device, offer
):
    nodes = relayed()
    node = start_store(0) if offer == "without room" else nodes.sender
    receiver = allocate(nodes.receiver if offer == "stalled" else node, BIG, device="cpu")
    before = memory_in_use(device)
    with worker(node, HUGE) as sender:
        ticket, pid = sender.call("offer", ALL, "a"), sender.call("pid")
        if offer == "stalled":
            nodes.relay.stop_after(4 << 20)
            pull = receiver.pull(ticket, ALL)
            eventually(lambda: nodes.relay.stopped)
        assert memory_in_use(device) - before > HUGE.nbytes
        os.kill(pid, signal.SIGKILL)
        # The daemon's context stays for as long as a lane is stuck.
        most = HUGE.nbytes // 2 if offer == "stalled" else SLACK
        eventually(lambda: memory_in_use(device) - before < most, seconds=2)
    if offer == "stalled":
        nodes.relay.resume()
        assert isinstance(pull.exception(), TransferError)
    elif offer == "without room":
        assert isinstance(receiver.pull(ticket, ALL).exception(), TicketError)
    else:
        receiver.pull(ticket, ALL).result()
        assert holds(receiver, ALL, "a")


@pytest.mark.parametrize("how", ["offer", "push", "save"])
def test_a_copy_follows_the_kernel_that_writes_its_source(allocate, far, how, request):
    sender, receiver, keys = allocate(), allocate(far), keys_of(request.node.name, 1)
    target = sender if how == "save" else receiver
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for value, cycles in ((1, 1), (9, A_SECOND_OR_SO)):  # the first round loads the kernels
            stream.synchronize()
            torch.cuda._sleep(cycles)
            for layer in sender.layers:
                layer[1].fill_(value)
        if how == "save":
            moved = sender.save(keys, [1])
        elif how == "offer":
            ticket = sender.offer([1])
        else:
            sender.push(ticket := receiver.client.meeting(os.urandom(8).hex()), [1])
        assert not stream.query(), "the call waited for the kernels"
    (moved if how == "save" else receiver.pull(ticket, [2])).result()
    if how == "save":
        sender.load(keys, [2]).result()
    assert all((layer[2] == 9).all() for layer in target.layers)


@pytest.mark.parametrize("how", ["pull", "expect"])
def test_a_copy_follows_the_kernel_that_clears_its_target(allocate, how):
    sender, receiver = allocate(device="cpu"), allocate()
    fill(sender, [1], "a")
    for cycles in (1, A_SECOND_OR_SO):
        torch.cuda.synchronize()
        torch.cuda._sleep(cycles)
        for layer in receiver.layers:
            layer[2].zero_()
    moved = receiver.pull(sender.offer([1]), [2]) if how == "pull" else sender.push(receiver.expect([2]), [1])
    assert not torch.cuda.current_stream().query(), "the call waited for the kernels"
    moved.result()
    assert holds(receiver, [2], "a")


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_frees_the_arena_and_the_daemons_context(allocate, start_node, device, level):
    allocate().layers[0].zero_()  # loads what torch needs
    node, before = start_node(), memory_in_use(device)
    allocate(node, device="cpu")
    assert memory_in_use(device) - before < SLACK
    cache = allocate(node, HUGE)
    cache.client.sleep(level)
    assert memory_in_use(device) - before < SLACK
    cache.client.wake()
    cache.pull(offered(cache, [1]), [2]).result()
    assert holds(cache, [2], "a")


def test_a_transfer_within_a_graphs_capture_is_refused_and_spares_the_graph(allocate):
    cache, graph = allocate(), torch.cuda.CUDAGraph()
    cache.layers[0].fill_(0)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        cache.layers[0].fill_(1)
        refused = cache.save([b"captured"], [1])
    assert isinstance(refused.exception(), InvalidRequestError)
    graph.replay()
    assert (cache.layers[0] == 1).all()
