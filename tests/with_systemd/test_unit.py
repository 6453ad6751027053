"""systemd/kvd.service as it ships, under a real systemd."""

import json
import stat

import pytest

from kvd import Client, DaemonDeadError
from kvd.client.probe import check_health, get_status
from kvd.protocol.paths import Sockets
from tests.support import LAYOUT, eventually, fill, holds, keys_of, loads, save

KVD = "/opt/kvd/bin/kvd"


@pytest.fixture
def cache_on(stack):
    return lambda node, layout=LAYOUT: stack.enter_context(Client(node.runtime_dir)).allocate(
        layout, model="m"
    )


def test_started_means_serving_as_a_confined_user(node):
    check_health(Sockets(node.runtime_dir), 10)
    pid = node.show("MainPID")
    status = dict(line.split(":\t") for line in (node.root / f"proc/{pid}/status").read_text().splitlines())
    assert status["Uid"].split()[0] == node.run("id", "-u", "kvd").stdout.strip() != "0"
    assert (status["NoNewPrivs"], status["Seccomp"], int(status["CapBnd"], 16)) == ("1", "2", 0)
    assert json.loads(node.log().splitlines()[-1])["event"] == "serving"


def test_only_the_group_reaches_the_sockets(node):
    def as_engine(groups, *command):
        return node.run("setpriv", "--reuid=54321", "--regid=54321", groups, *command, check=False)

    member = f"--groups={node.run('id', '-g', 'kvd').stdout.strip()}"
    assert as_engine(member, KVD, "health", "--runtime-dir=/run/kvd").stdout == "healthy\n"
    assert as_engine(member, KVD, "reset", "--runtime-dir=/run/kvd").returncode == 0
    assert "Permission denied" in as_engine("--clear-groups", KVD, "health", "--runtime-dir=/run/kvd").stdout
    for path in Sockets("/run/kvd").all:
        assert as_engine(member, "test", "-w", path).returncode == 0
        assert as_engine("--clear-groups", "test", "-w", path).returncode == 1
        assert not (node.runtime_dir / path.name).stat().st_mode & stat.S_IRWXO
    assert as_engine(member, "test", "-w", "/run/kvd").returncode == 1
    assert as_engine(member, "test", "-x", "/var/lib/kvd").returncode == 1


@pytest.mark.parametrize("how", ["restart", "kill --signal=KILL", "kill --signal=STOP"])
def test_workers_and_the_ram_store_outlive_a_restart_a_crash_and_a_freeze(node, cache_on, how):
    cache, directory = cache_on(node), node.runtime_dir.stat().st_ino
    save(cache, "a", 30)
    eventually(lambda: node.show("NFileDescriptorStore") == "1")
    pid, offer = node.show("MainPID"), cache.finished(cache.offer([1]))
    node.systemctl(*how.split())
    assert isinstance(offer.exception(60), DaemonDeadError)
    eventually(lambda: node.show("MainPID") not in (pid, "0") and node.show("ActiveState") == "active")
    eventually(lambda: not get_status(Sockets(node.runtime_dir), 10).store.recovering)
    assert node.runtime_dir.stat().st_ino == directory
    assert cache.lookup(keys_of("a", 30)) == 30
    assert loads(cache, "a", 30)


def test_the_watchdog_replaces_a_daemon_that_has_lost_a_socket(node):
    pid = node.show("MainPID")
    Sockets(node.runtime_dir).input.unlink()
    eventually(lambda: node.show("MainPID") not in (pid, "0") and node.show("ActiveState") == "active", 60)
    assert "the input actor failed its check" in node.log()
    check_health(Sockets(node.runtime_dir), 10)
    fed = node.show("WatchdogTimestampMonotonic")
    eventually(lambda: node.show("WatchdogTimestampMonotonic") != fed)


def test_a_stop_drains_a_push_under_way(node, cache_on):
    sender, receiver = cache_on(node), cache_on(node)
    fill(sender, [1, 2], "a")
    ticket = receiver.expect([3, 4])
    push = sender.push(ticket, [1, 2], layers=1)
    eventually(lambda: get_status(Sockets(node.runtime_dir), 10).claims)
    node.systemctl("stop", "--no-block")
    eventually(lambda: get_status(Sockets(node.runtime_dir), 10).draining)
    sender.advance(ticket)
    push.result()
    assert holds(receiver, [3, 4], "a")
    eventually(lambda: node.show("ActiveState") == "inactive")


def test_the_disk_tier_lives_in_the_state_directory(node, cache_on, stack):
    config = node.root / "etc/kvd/kvd.toml"
    stack.callback(config.write_text, config.read_text())
    config.write_text('store.disk = "64MiB"\nhttp.listen = "[::]:9420"\n')
    node.systemctl("restart")
    save(cache := cache_on(node), "a", 30)
    node.systemctl("stop")
    node.systemctl("start")
    eventually(lambda: cache.lookup(keys_of("a", 30)) == 30)
    assert loads(cache, "a", 30)
    assert list((node.root / "var/lib/kvd").rglob("*.blocks"))
