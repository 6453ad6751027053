"""A short run of tests/soak, and what its long runs have found."""

import subprocess
import sys
from pathlib import Path

from tests.support import fill, holds


def test_every_byte_is_right_under_faults():
    command = [sys.executable, "-m", "tests.soak", "--transfers=1200", "--faults=3", "--parts=2", "--seed=17"]
    run = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert all(fault in run.stdout for fault in ("kill_daemon", "kill_worker", "cut_link"))


def test_a_daemon_that_is_stopped_with_a_push_expected_from_a_peer_dials_no_more(allocate, start_node):
    node = start_node()
    cache = allocate(node)
    expected = cache.pull(allocate().client.meeting("never-pushed"), [1])
    cache.lookup([])  # the daemon has it now
    assert node.stop() == 0
    assert expected.exception()
    assert "Traceback" not in node.log.read_text()


def test_a_cache_may_push_to_itself_layer_by_layer(allocate):
    cache = allocate()
    fill(cache, [1], "a")
    ticket = cache.expect([2], timeout=10)
    pushed = cache.push(ticket, [1], layers=1)
    cache.advance(ticket)
    pushed.result()
    cache.finished(ticket).result()
    assert holds(cache, [2], "a")
