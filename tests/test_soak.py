"""A short run of tests/soak, and what its long runs have found."""

import subprocess
import sys
from pathlib import Path


def test_every_byte_is_right_under_faults():
    command = [sys.executable, "-m", "tests.soak", "--transfers", "2000", "--faults", "6", "--seed", "SEED"]
    run = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "6 faults" in run.stdout


def test_a_daemon_that_is_stopped_with_a_push_expected_from_a_peer_dials_no_more(allocate, start_node):
    node = start_node()
    cache = allocate(node)
    expected = cache.pull(allocate().client.meeting("never-pushed"), [1])
    cache.lookup([])  # the daemon has it now
    assert node.stop() == 0
    assert expected.exception()
    assert "Traceback" not in node.log.read_text()
