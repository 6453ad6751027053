"""A short run of tests/soak."""

import subprocess
import sys
from pathlib import Path


def test_every_byte_is_right_under_faults():
    command = [sys.executable, "-m", "tests.soak", "--transfers", "2000", "--faults", "6", "--seed", "SEED"]
    run = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "6 faults" in run.stdout
