"""Arenas on a GPU, between real processes."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import pytest
import torch

from kvd import KvdError
from kvd.client.ordering import Ordering
from kvd.memory.devices import arena_type, check_devices, context_bytes, shared_name
from kvd.memory.host import HostArena
from kvd.memory.movers import copy
from kvd.protocol.errors import CapacityError, ConfigError
from tests.ends import whole
from tests.support import LAYOUT, eventually

GIB = 1 << 30
_OTHER = """
import socket, sys
from kvd.memory.devices import arena_type
link, device, nbytes = socket.socket(fileno=int(sys.argv[1])), sys.argv[2], int(sys.argv[3])
kind = arena_type(device)
while message := socket.recv_fds(link, 4096, 1):
    fds = message[1]
    exec(message[0])
    socket.send_fds(link, [b"done"], fds)
"""


@contextmanager
def other_process(device, nbytes=GIB):
    """Runs statements, with `fds` going in and out. Its GPUs are numbered in reverse. It ends by SIGKILL."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    names = [shared_name(f"cuda:{n}").removeprefix("cuda:") for n in range(torch.cuda.device_count())]
    command = [sys.executable, "-c", _OTHER, str(theirs.fileno()), device, str(nbytes)]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(reversed(names))}

    def run(statements, *fds):
        socket.send_fds(ours, [statements.encode()], fds)
        answer, returned, _, _ = socket.recv_fds(ours, 16, 1)
        assert answer == b"done"
        return returned

    with ours, subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()]) as process:
        theirs.close()
        try:
            yield run
        finally:
            process.send_signal(signal.SIGKILL)


ADOPT = "arena = kind(fds.pop(), nbytes, device)"


def free_memory():
    return torch.cuda.mem_get_info(0)[0]


def test_an_arena_outlives_its_maker_and_the_next_process_adopts_it(gpu):
    with other_process(gpu) as maker:
        (fd,) = maker("arena = kind.create(nbytes, device); fds = [arena.fd]")
        arena = arena_type(gpu)(fd, GIB, gpu)
    with closing(arena), other_process(gpu) as successor:
        tensor = arena.tensor()
        assert tensor.data_ptr() == arena.address and not tensor.any()
        tensor[:] = 5
        torch.cuda.synchronize()
        successor(ADOPT, arena.fd)
        successor("import torch; assert (arena.tensor().add_(1) == 6).all()")
        assert (tensor == 6).all()


def test_the_last_arena_takes_the_context_with_it(gpu):
    free_memory()  # makes this process's own context
    with other_process(gpu) as other:
        other("from kvd.memory.devices import shared_name; shared_name('cuda:0')")
        before = free_memory()
        other("arena = kind.create(nbytes, device)")
        assert before - free_memory() - GIB == pytest.approx(context_bytes(gpu), rel=0.2)
        other("arena.close()")
        eventually(lambda: free_memory() > before - (32 << 20))


def test_memory_that_was_used_before_comes_zeroed(on_gpu):
    for _ in range(2):
        with closing(on_gpu(GIB + 1)) as arena:
            assert arena.nbytes > GIB and not arena.tensor().any()
            arena.tensor()[:] = 1


def test_after_detaching_writes_reach_nobody_and_the_memory_is_the_others_to_free(gpu, on_gpu):
    with closing(on_gpu(GIB)) as arena, other_process(gpu) as other:
        tensor = arena.tensor().fill_(3)
        other(ADOPT, arena.fd)
        arena.detach()
        tensor.fill_(4)
        torch.cuda.synchronize()
        other("import torch; assert (arena.tensor() == 3).all()")
        before = free_memory()
        other("arena.close()")
        assert free_memory() - before > 0.9 * GIB


@pytest.mark.parametrize("keep", [True, False])
def test_sleep_frees_memory_once_both_sides_let_go_and_wake_keeps_the_addresses(gpu, on_gpu, keep):
    with closing(on_gpu(GIB)) as arena, other_process(gpu) as other:
        tensor = arena.tensor().fill_(3)
        other(ADOPT, arena.fd)
        awake = free_memory()
        arena.sleep(keep=keep)
        assert free_memory() - awake < GIB // 2
        other("arena.close()")
        assert free_memory() - awake > 0.9 * GIB
        with pytest.raises(KvdError, match="asleep"):
            copy(whole(arena, LAYOUT, [0]), whole(HostArena.create(LAYOUT.nbytes), LAYOUT, [0]))
        arena.wake()
        assert (tensor == 3 * keep).all()
        other(ADOPT, arena.fd)
        other(f"import torch; assert (arena.tensor() == {3 * keep}).all()")


def test_a_copy_waits_for_the_kernel_that_writes_its_source_and_its_caller_does_not(on_gpu):
    host, sent, errors = HostArena.create(LAYOUT.nbytes), threading.Event(), []

    def act():
        copy(whole(arena, LAYOUT, range(64)), whole(host, LAYOUT, range(64)))
        sent.set()

    with closing(on_gpu(LAYOUT.nbytes)) as arena, closing(Ordering()) as ordering:
        tensor = arena.tensor().fill_(1)  # loads the kernel, which would otherwise wait for the device
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(2 * 10**9)  # in cycles
            tensor.fill_(9)
            ordering.submit([arena.fence], act, errors.append)
        assert not sent.is_set()
    assert not errors and (host.tensor() == 9).all()


def test_errors_name_their_cause(gpu, on_gpu):
    with pytest.raises(CapacityError, match="in all"):
        on_gpu(1 << 50)
    with pytest.raises(CapacityError, match=r"out of memory.*are free"):
        on_gpu(free_memory() + (64 << 20))
    with pytest.raises(ConfigError, match="no cuda:99"):
        shared_name("cuda:99")
    with pytest.raises(ConfigError, match="cannot see"):
        on_gpu(1, "cuda:GPU-00000000-0000-0000-0000-000000000000")
    host = HostArena.create(2 << 20)
    with pytest.raises(KvdError, match="cuMemImportFromShareableHandle"):
        arena_type(gpu)(os.dup(host.fd), host.nbytes, gpu)
    with closing(on_gpu(2 << 20)) as arena:
        with pytest.raises(KvdError, match="cuMemMap"):
            arena_type(gpu)(os.dup(arena.fd), GIB, gpu)
        check_devices()


def test_a_poisoned_context_fails_the_check(gpu):
    with other_process(gpu) as other:
        other("""
import pytest, torch
from kvd.memory.devices import check_devices
arena = kind.create(nbytes, device)
tensor = arena.tensor()
check_devices()
with pytest.raises(RuntimeError):
    tensor[torch.tensor([2 * nbytes], device=tensor.device)].item()  # fails an assertion on the device
with pytest.raises(Exception, match="poisoned"):
    check_devices()
""")
