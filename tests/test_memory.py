"""Layouts, the planner, the movers' queue and the memory limit, with no daemon."""

import asyncio
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from kvd import InvalidRequestError, Layout
from kvd.memory.capacity import available_memory
from kvd.memory.host import HostArena
from kvd.memory.movers import Movers, copy
from kvd.memory.plan import End, slices
from tests.lanes import over_a_lane
from tests.support import LAYOUT


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers": 0}, "layers is 0"),
        ({"blocks": 2.0}, "blocks is 2.0"),
        ({"dtype": "bf16"}, "write one of .*bfloat16"),
        ({"strides": (1, 2)}, "four numbers"),
        ({"strides": (32768, 512, 128, 16)}, "overlap"),
        ({"offset": 1}, "multiples of 2"),
    ],
)
def test_a_bad_layout_is_named(changes, message):
    with pytest.raises(InvalidRequestError, match=message):
        replace(LAYOUT, **changes)


def indexed(arena, layout):
    shape, strides = (*layout.shape, layout.row_bytes), (*layout.byte_strides, 1)
    return np.ndarray(shape, np.int8, np.asarray(arena), layout.offset, strides)


@st.composite
def ends(draw, layers, heads, blocks, block_size):
    """A window of a cache with random bytes, any order of axes, and gaps."""
    more_layers, more_heads = draw(st.integers(0, 2)), draw(st.integers(0, 2))
    layout = Layout(layers + more_layers, 8, heads + more_heads, block_size, 2, "float16")
    layout = layout.in_order("".join(draw(st.permutations("LBHN"))) + "C")
    gap = draw(st.sampled_from([1, 1, 3]))
    layout = replace(
        layout, strides=tuple(gap * s for s in layout.strides), offset=draw(st.sampled_from([0, 64]))
    )
    arena = HostArena.create(layout.nbytes)
    np.asarray(arena)[:] = np.random.default_rng().integers(-128, 128, layout.nbytes)
    layer, head = draw(st.integers(0, more_layers)), draw(st.integers(0, more_heads))
    ids = np.array(draw(st.permutations(range(8)))[:blocks])
    return End(arena, layout, ids, (layer, layer + layers), (head, head + heads))


@pytest.mark.parametrize("move", [copy, over_a_lane])
@settings(deadline=None, derandomize=True)
@given(
    data=st.data(), shape=st.tuples(*[st.integers(1, 5)] * 4), slice_bytes=st.sampled_from([1, 200, 10**6])
)
def test_a_plan_moves_what_plain_indexing_does(move, data, shape, slice_bytes):
    source, target = data.draw(ends(*shape)), data.draw(ends(*shape))
    expected = np.asarray(target.arena).copy()
    windows = [(slice(*end.layers), end.blocks, slice(*end.heads)) for end in (source, target)]
    indexed(expected, target.layout)[windows[1]] = indexed(source.arena, source.layout)[windows[0]]
    for (_, read), (_, written) in zip(slices(source, slice_bytes), slices(target, slice_bytes), strict=True):
        move(read, written)
    assert np.array_equal(np.asarray(target.arena), expected)


def test_movers_take_the_most_urgent_slice_and_an_abort_waits_for_the_running_one():
    done, entered, leave = [], threading.Event(), threading.Event()

    def blocked():
        entered.set()
        leave.wait()

    def noting(name):
        return iter([lambda: done.append(name)] * 2)

    async def main():
        movers = Movers(threads=1)
        aborted = asyncio.create_task(movers.run(iter([blocked, *noting("aborted")]), 0))
        await asyncio.to_thread(entered.wait)
        others = [
            movers.run(noting(name), priority) for name, priority in (("a", 1), ("b", 1), ("urgent", -1))
        ]
        others = asyncio.gather(*others)
        aborted.cancel()
        assert not (await asyncio.wait([aborted], timeout=0.1))[0]
        leave.set()
        await others
        assert aborted.cancelled()
        movers.close()

    asyncio.run(main())
    assert done == ["urgent", "urgent", "a", "a", "b", "b"]


@pytest.mark.parametrize(
    ("membership", "mount", "files"),
    [
        ("0::/pod/engine", "", ("memory.max", "memory.current", "")),
        ("4:memory:/pod/engine", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")),
    ],
    ids=["v2", "v1"],
)
def test_a_parent_cgroups_limit_counts_and_its_file_cache_does_not(tmp_path, membership, mount, files):
    limit, usage, prefix = files
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"2:cpu:/\n{membership}\n")
    assert available_memory(tmp_path) > psutil.virtual_memory().available / 2
    pod = tmp_path / "sys/fs/cgroup" / mount / "pod"
    pod.mkdir(parents=True)
    (pod / limit).write_text("1000\n")
    (pod / usage).write_text("700\n")
    (pod / "memory.stat").write_text(f"{prefix}inactive_file 40\n{prefix}active_file 10\n")
    assert available_memory(tmp_path) == 350


def test_an_arena_needs_nothing_that_condas_python_lacks():
    code = """
import fcntl, os
for module in (fcntl, os):
    for name in [name for name in vars(module) if "SEAL" in name or "MFD_" in name or "memfd" in name]:
        delattr(module, name)
from kvd.memory.host import HostArena
arena = HostArena.create(4096)
os.ftruncate(arena.fd, 0)
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stderr.splitlines()[-1].startswith("PermissionError")
