"""All of the GPU path that needs no GPU: its plans, its stages, sleep, ordering, and the lack of a driver."""

import ctypes
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvd import InvalidRequestError, KvdError, Layout
from kvd.cli.cases import CASES
from kvd.client.ordering import Ordering
from kvd.memory import libc
from kvd.memory.boxes import boxes
from kvd.memory.cuda.driver import cuda, require_success
from kvd.memory.cuda.mover import operations
from kvd.memory.devices import check_devices, context_bytes, shared_name
from kvd.memory.host import HUGE_PAGE, HostArena, SparseArena
from kvd.memory.pinning import PinnableArena
from kvd.memory.staging import Stage
from kvd.protocol.errors import CapacityError
from tests.ends import after_copying, noise, shapes, whole, windows
from tests.support import LAYOUT

MOST_PITCH = 2**31 - 1
examples = settings(deadline=None, derandomize=True)


@settings(examples, max_examples=400)
@given(data=st.data(), shape=shapes, most_pitch=st.sampled_from([MOST_PITCH, 100]))
def test_a_batch_as_nvidias_structs_describe_it_moves_what_plain_indexing_does(data, shape, most_pitch):
    source, target = data.draw(windows(*shape)), data.draw(windows(*shape))
    expected = after_copying(source, target)
    batch = operations(boxes(source, target, most_pitch), source.arena.address, target.arena.address)
    for index in range(len(batch)):
        box = cuda.CUDA_MEMCPY3D_BATCH_OP(batch[index:].ctypes.data)
        width, height, depth = box.extent.width, box.extent.height, box.extent.depth
        assert box.srcAccessOrder == cuda.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        assert box.flags == cuda.CUmemcpyFlags.CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE
        assert box.src.type == box.dst.type == cuda.CUmemcpy3DOperandType.CU_MEMCPY_OPERAND_TYPE_POINTER
        sides = box.dst.op.ptr, box.src.op.ptr
        for side in sides:
            assert side.rowLength >= width and side.layerHeight >= height
            assert height == 1 or side.rowLength <= most_pitch
        for z, y in np.ndindex(depth, height):
            ctypes.memmove(*(int(s.ptr) + (z * s.layerHeight + y) * s.rowLength for s in sides), width)
    assert np.array_equal(np.asarray(target.arena), expected)


@pytest.mark.parametrize(("order", "per_block", "width"), [("LBHNC", 1, 64 << 10), ("LBNHC", 8, 512)])
def test_a_save_is_a_few_boxes_for_each_block(order, per_block, width):
    layout = CASES["large"].layout
    arena = SparseArena.create(layout.nbytes)
    source, target = (whole(arena, layout.in_order(o), [5, 3, 9]) for o in (order, "BLHNC"))
    plan = boxes(source, target, MOST_PITCH)
    assert (len(plan.source.starts), plan.width) == (3 * per_block, width)


@pytest.mark.parametrize(
    ("blocks", "message"), [([0, 64], "outside its arena"), ([-1, 0], "outside"), ([0], "differ in shape")]
)
def test_a_copy_that_would_stray_is_refused(blocks, message):
    arena = HostArena.create(LAYOUT.nbytes)
    with pytest.raises(InvalidRequestError, match=message):
        boxes(whole(arena, LAYOUT, [1, 2]), whole(arena, LAYOUT, blocks), MOST_PITCH)


@examples
@given(data=st.data(), shape=shapes, piece_bytes=st.sampled_from([1, 200, 10**6]))
def test_staging_moves_what_plain_indexing_does(data, shape, piece_bytes):
    source, target = data.draw(windows(*shape)), data.draw(windows(*shape))
    expected = after_copying(source, target)
    with closing(Stage(piece_bytes)) as stage:
        stage.copy(source, target)
    assert np.array_equal(np.asarray(target.arena), expected)


class Ledger:
    """Notes which ranges an arena asks to have pinned. It pins nothing."""

    numa_node = 0

    def __init__(self):
        self.ranges = {}

    def pin(self, arena, address, nbytes):
        self.ranges[address] = nbytes

    def unpin(self, arena, address):
        del self.ranges[address]


def test_the_store_asks_to_pin_whole_blocks_and_never_a_hole():
    block = Layout(3, 1, 1, 16, 328, "uint8")  # not a whole number of pages
    layout = Layout(3, 2500, 1, 16, 328, "uint8", offset=HUGE_PAGE).in_order("BLHNC")
    arena, ledger = PinnableArena.create(layout.nbytes), Ledger()
    arena.divide(HUGE_PAGE, block.block_bytes)

    def hold(slots):
        end = whole(arena, layout, slots)
        return arena.hold(boxes(end, end, MOST_PITCH).target, ledger)

    hold([0])()
    ((first, nbytes),) = ledger.ranges.items()
    assert first == arena.address + HUGE_PAGE and nbytes % block.block_bytes == nbytes % 4096 == 0
    assert libc.is_resident(first, nbytes)
    hold(range(2500))()
    assert sum(ledger.ranges.values()) == 2500 * block.block_bytes

    let_go, hole = hold([7]), (HUGE_PAGE, 3 * HUGE_PAGE)
    with ThreadPoolExecutor(1) as thread:
        discarded = thread.submit(arena.discard, *hole)
        with pytest.raises(TimeoutError):
            discarded.result(0.1)
        let_go()
        discarded.result()
    assert len(ledger.ranges) == 2 and hold([500]) is None
    np.asarray(arena)[slice(*hole)] = 1
    hold([500])()
    assert len(ledger.ranges) == 3
    arena.unpin(ledger)
    assert not ledger.ranges


def shared_memory():
    (line,) = (line for line in Path("/proc/meminfo").read_text().splitlines() if line.startswith("Shmem:"))
    return int(line.split()[1]) << 10


def test_sleep_frees_memory_once_both_sides_let_go_and_wake_keeps_the_addresses():
    worker = HostArena.create(nbytes := 512 << 20)
    daemon, tensor = HostArena(os.dup(worker.fd)), worker.tensor()
    tensor[:] = 7
    awake = shared_memory()
    worker.sleep(keep=False)
    assert worker.asleep and np.asarray(daemon)[-1] == 7
    daemon.close()
    assert awake - shared_memory() > nbytes // 2  # the rest of the machine goes on meanwhile
    worker.wake()
    assert not worker.asleep and tensor.data_ptr() == worker.address and not tensor.any()
    np.asarray(HostArena(os.dup(worker.fd)))[-1] = 9
    assert tensor[-1] == 9


def test_a_wake_without_memory_leaves_the_arena_asleep(monkeypatch):
    arena = HostArena.create(1 << 20)
    arena.sleep(keep=False)
    with monkeypatch.context() as patch, pytest.raises(CapacityError):
        patch.setattr("kvd.memory.capacity.available_memory", lambda: 0)
        arena.wake()
    assert arena.asleep
    arena.wake()
    assert os.fstat(arena.fd).st_size == 1 << 20


def test_sleep_can_keep_the_contents():
    arena = noise(1 << 20)
    before = np.asarray(arena).copy()
    arena.sleep(keep=True)
    assert arena.asleep
    arena.wake()
    assert np.array_equal(np.asarray(HostArena(os.dup(arena.fd))), before)


def test_requests_wait_for_their_fences_in_order_and_their_caller_does_not():
    kernel, done = threading.Event(), []

    def lost():
        raise KvdError("the GPU is lost")

    with closing(Ordering()) as ordering:

        def submit(name, *waits):
            fences = [lambda wait=wait: wait for wait in waits]
            ordering.submit(fences, lambda: done.append(name), lambda error: done.append(f"{name}: {error}"))

        submit("idle", None)
        assert done == ["idle"]
        submit("fenced", kernel.wait)
        submit("plain")
        submit("failing", lost)
        submit("last", None)
        assert done == ["idle"]
        kernel.set()
    assert done == ["idle", "fenced", "plain", "failing: the GPU is lost", "last"]


@pytest.mark.parametrize("device", ["cuda", "cuda:-1", "cuda:0\n", "gpu", "cuda:GPU-1", 0, None])
def test_a_bad_device_is_named(device):
    with pytest.raises(InvalidRequestError, match="write 'cpu' or 'cuda:N'"):
        shared_name(device)


def test_the_host_needs_no_context():
    check_devices()
    assert (shared_name("cpu"), context_bytes("cpu")) == ("cpu", 0)


@pytest.mark.parametrize(
    ("before", "message"),
    [
        ("", ("driver cannot be loaded", "sees no GPU")),
        ("import sys; sys.modules['cuda'] = None", ("needs the package cuda-bindings",)),
    ],
)
def test_what_is_missing_for_a_gpu_is_named(before, message):
    code = f"{before}\nfrom kvd.memory.devices import shared_name\nshared_name('cuda:0')"
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.run([sys.executable, "-c", code], env=hidden, capture_output=True, text=True).stderr
    assert "ConfigError" in output and any(cause in output.splitlines()[-1] for cause in message)


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [(2, CapacityError, "out of memory"), (700, KvdError, "poisoned"), (999, KvdError, "lost or faulty")],
)
def test_a_drivers_error_names_its_cause(code, kind, message):
    with pytest.raises(kind, match=f"{message}.*cuMemCreate: CUDA_ERROR_"):
        require_success(code, "cuMemCreate")
