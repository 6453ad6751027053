"""kvd installs and runs outside its checkout."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support import eventually

ROOT = Path(__file__).parent.parent


@pytest.mark.timeout(1200)
def test_a_wheel_and_a_git_url_both_serve(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    run(sys.executable, "-m", "venv", "venv")
    pip, kvd = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/kvd"
    same_torch = f"torch=={version('torch').partition('+')[0]}"  # which spares a download
    where = "--runtime-dir", tmp_path / "run"
    for source in (*tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"):
        run(pip, "install", "--no-compile", source, same_torch)
        with subprocess.Popen([kvd, "serve", *where], cwd=tmp_path) as daemon:
            try:
                eventually(lambda: subprocess.run([kvd, "health", *where], cwd=tmp_path).returncode == 0)
            finally:
                daemon.terminate()
        assert daemon.returncode == 0
        run(pip, "uninstall", "--yes", "kvd-daemon")
