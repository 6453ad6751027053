"""The import rules, as the table in docs/architecture.md states them."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = sorted(path.parent.name for path in ROOT.glob("kvd/*/__init__.py"))


def rules():
    """For each package, the others that it may import."""
    allowed = {}
    for line in (ROOT / "docs/architecture.md").read_text().splitlines():
        if line.startswith("| `kvd/"):
            _, names, _, imports, _ = map(str.strip, line.split("|"))
            words = {"nothing of ours": [], "all above": list(allowed), "any": PACKAGES}
            allowed |= dict.fromkeys(re.findall(r"kvd/(\w+)", names), words.get(imports, imports.split(", ")))
    return allowed


def imports_of(package):
    """Also those within functions."""
    for path in (ROOT / "kvd" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path, f"{prefix}{alias.name}") for alias in node.names)


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_only_what_it_may(package):
    allowed = {package, *rules()[package]}
    for path, name in imports_of(package):
        top, _, rest = name.partition(".")
        assert top != "vllm" or package == "connector", f"{path} imports {name}"
        if top == "kvd" and package != "cli":  # `from kvd import Client` is an import of the client
            part = rest.partition(".")[0]
            assert (part if part in PACKAGES else "client") in allowed, f"{path} imports {name}"


def test_the_probe_imports_neither_torch_nor_numpy(daemon):
    command = [sys.executable, "-X", "importtime", "-m", "kvd", "health", "--runtime-dir", daemon.runtime_dir]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "zmq" in imported
    assert not imported & {"torch", "numpy"}


def test_a_daemon_that_has_worked_has_no_torch(allocate, shared_daemons):
    sender, receiver = map(allocate, shared_daemons)
    receiver.pull(sender.offer([1]), [1]).result()
    sender.push(receiver.expect([2]), [2]).result()
    sender.save([b"imports"], [1]).result()
    sender.load([b"imports"], [3]).result()
    for daemon in shared_daemons:
        mapped = Path(f"/proc/{daemon.process.pid}/maps").read_text()
        assert "numpy" in mapped
        assert "libtorch" not in mapped
