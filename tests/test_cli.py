"""The commands, run as users run them."""

import json
import os
import re
import signal
import socket
import stat
import subprocess
import sys

import pytest

from kvd.cli.scratch import ScratchDaemon, free_port_pair
from kvd.protocol.paths import Sockets
from tests.support import keys_of, save


def kvd(*arguments, python=(), **env):
    command = [sys.executable, *python, "-m", "kvd", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env, timeout=600)


def refusal(*arguments):
    done = kvd(*arguments)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr


def test_health_tells_running_frozen_and_dead_apart():
    with ScratchDaemon() as daemon:
        env = {"KVD_RUNTIME_DIR": str(daemon.runtime_dir)}
        done = kvd("health", python=["-X", "importtime"], **env)
        assert (done.returncode, done.stdout) == (0, "healthy\n")
        assert "torch" not in done.stderr
        assert "numpy" not in done.stderr
        daemon.process.send_signal(signal.SIGSTOP)
        done = kvd("health", "--timeout", 0.2, **env)
        assert done.returncode == 1
        assert "did not answer" in done.stdout
        daemon.stop(signal.SIGKILL)
        done = kvd("health", "--json", **env)
        assert done.returncode == 1
        assert "Connection refused" in json.loads(done.stdout)["cause"]
        assert str(daemon.runtime_dir) in refusal("status", "--runtime-dir", daemon.runtime_dir)


def test_status_shows_caches_but_no_secret_and_no_raw_text(allocate, daemon):
    cache = allocate(model="[red]\x1b[2J")
    ticket = cache.offer([1, 2, 3])
    plain, as_json = (
        kvd("status", "--runtime-dir", daemon.runtime_dir, *more).stdout for more in ([], ["--json"])
    )
    assert json.loads(as_json)["caches"][0]["offered_blocks"] == 3
    assert "[red]\\x1b[2J" in plain
    for text in (plain, as_json, daemon.log.read_text()):
        assert not any(secret in text for secret in (ticket["shards"][0]["secret"], cache.handle, "\x1b"))
    cache.abort(ticket)


def test_sockets_are_private_reclaimed_when_stale_and_removed_on_stop():
    with ScratchDaemon() as daemon:
        paths = Sockets(daemon.runtime_dir).all
        assert not any(path.stat().st_mode & stat.S_IRWXO for path in paths)
        daemon.stop(signal.SIGKILL)
        assert all(path.exists() for path in paths)
        assert daemon.start().stop(signal.SIGINT) == 0
        assert not any(path.exists() for path in paths)


def test_a_second_daemon_leaves_the_first_unharmed(daemon):
    boot = daemon.status().boot
    assert f"another kvd is serving {daemon.runtime_dir}" in refusal(
        "serve", "--runtime-dir", daemon.runtime_dir
    )
    assert daemon.status().boot == boot


def test_too_long_a_path_is_named(tmp_path):
    assert f"{'x' * 100}/kvd_data_socket is too long" in refusal(
        "serve", "--runtime-dir", tmp_path / ("x" * 100)
    )


@pytest.mark.parametrize("taken", [0, 1], ids=["control", "lanes"])
def test_a_taken_port_is_named(key_file, stack, taken):
    port = free_port_pair()
    stack.enter_context(socket.create_server(("127.0.0.1", port + taken)))
    daemon = ScratchDaemon(peer={"listen": f"127.0.0.1:{port}", "key_file": str(key_file)})
    stack.push(daemon)
    message = refusal("serve", "--config", daemon.config, "--runtime-dir", daemon.runtime_dir)
    assert f"cannot listen on 127.0.0.1:{port + taken}: Address already in use" in message


def test_keygen_writes_a_private_key_and_overwrites_none(tmp_path):
    path = tmp_path / "cluster.key"
    assert kvd("keygen", path).returncode == 0
    key = path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "File exists" in refusal("keygen", path)
    assert path.read_text() == key


def test_keygen_rotates_a_file_and_keeps_who_may_read_it(tmp_path):
    path = tmp_path / "cluster.key"
    assert "No such file" in refusal("keygen", "--add", path)
    kvd("keygen", path)
    path.chmod(0o640)
    old = path.read_text().strip()
    said = kvd("keygen", "--add", path).stdout
    new, kept = path.read_text().split()
    assert kept == old != new and new not in said
    kvd("keygen", "--retire", path)
    assert path.read_text().split() == [new]
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert list(tmp_path.iterdir()) == [path]


def test_more_memory_than_there_is_is_refused_with_both_sizes(stack):
    daemon = stack.push(ScratchDaemon(store={"memory": "900TiB"}))
    message = refusal("serve", "--config", daemon.config, "--runtime-dir", daemon.runtime_dir)
    assert re.search(r"store.memory is 900 TiB, but the machine or cgroup has [\d.]+ .iB available", message)


def test_reset_empties_the_store(allocate, daemon):
    cache, where = allocate(model="to reset"), ("--runtime-dir", daemon.runtime_dir)
    save(cache, "a", 3)
    assert "'to reset'" in kvd("status", *where).stdout
    assert kvd("reset", "--tier", "ram", "--model", "to reset", *where).stdout == "Dropped 3 blocks.\n"
    assert cache.lookup(keys_of("a", 3)) == 0


def test_replay_shows_a_hit_rate_for_each_size(tmp_path):
    trace = tmp_path / "trace.jsonl"
    lines = [json.dumps({"input_length": 1100, "hash_ids": ids}) for ids in ([0, 1, 2], [3, 4, 5], [0, 1, 6])]
    trace.write_text("\r\n".join([*lines, "", ""]), "utf-8-sig")
    rows = json.loads(kvd("replay", trace, "--memory", "128MiB", "192MiB", "1TB", "--json").stdout)
    assert [(row["blocks"], row["hit_rate"]) for row in rows] == [(2, 0), (3, 1 / 6), (14901, 2 / 6)]
    assert "--block-tokens" in refusal("replay", trace, "--memory", "1GiB", "--block-tokens", 16)
    assert "'lots' is not a size" in refusal("replay", trace, "--memory", "lots")
    trace.write_text(f"{lines[0]}\n{lines[1][:-1]}")
    assert "line 2" in refusal("replay", trace, "--memory", "1GiB")


def test_bench_reports_both_paths():
    rows = json.loads(kvd("bench", "--case", "short", "--rounds", 2, "--json").stdout)
    assert [(row["path"], row["bytes"]) for row in rows] == [("one node", 8 << 20), ("loopback TCP", 8 << 20)]


@pytest.mark.timeout(900)
def test_the_demo_answers_from_the_other_workers_kv():
    done = kvd("demo")
    assert done.returncode == 0, done.stderr
    assert "Ada Wren" in done.stdout
    assert "Same tokens as one process alone: yes" in done.stdout
