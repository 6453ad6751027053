"""A real systemd, as process 1 of namespaces of its own. It takes root to start one."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from tests.support import eventually

HERE = Path(__file__).parent


class Node:
    def __init__(self, pid):
        self._pid = pid
        self.root = Path(f"/proc/{pid}/root")
        self.runtime_dir = self.root / "run/kvd"

    def run(self, *command, check=True):
        entered = "nsenter", f"--target={self._pid}", "--all", *map(str, command)
        done = subprocess.run(entered, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr + self.log()
        return done

    def systemctl(self, *arguments):
        return self.run("systemctl", *arguments, "kvd").stdout.strip()

    def show(self, name):
        return self.systemctl("show", "--value", f"--property={name}")

    def log(self):
        return (self.root / "run/kvd.log").read_text()


def _own_cgroup():
    mount = next(part.mountpoint for part in psutil.disk_partitions(all=True) if part.fstype == "cgroup2")
    return Path(mount + Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())


@pytest.fixture(scope="session")
def booted():
    assert os.geteuid() == 0, "these tests need root"
    cgroup = _own_cgroup() / f"kvd-test-{os.getpid()}"
    cgroup.mkdir()
    enter = "sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', cgroup
    unshare = "unshare", "--pid", "--net", "--ipc", "--uts", "--cgroup", "--mount-proc", "--kill-child"
    python = sys.base_prefix, sysconfig.get_python_version(), sysconfig.get_path("purelib")
    command = *enter, *unshare, "sh", HERE / "boot.sh", HERE.parent.parent, *python
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            (init,) = eventually(psutil.Process(process.pid).children)
            eventually(lambda: init.name() == "systemd")
            node = Node(init.pid)
            eventually((node.root / "run/systemd/private").exists)
            yield node
        finally:
            process.kill()
    eventually(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
    for directory, _, _ in os.walk(cgroup, topdown=False):
        Path(directory).rmdir()


@pytest.fixture
def node(booted):
    booted.systemctl("start")
    yield booted
    booted.systemctl("stop")
    assert booted.show("Result") == "success"
