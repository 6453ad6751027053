"""The directory, on a real server."""

import asyncio
import signal
import subprocess
from contextlib import asynccontextmanager

import pytest
import valkey

from kvd import DaemonDeadError
from kvd.cli.scratch import ScratchDaemon, loopback_peer
from kvd.cluster import directory as directory_module
from kvd.cluster import server as server_module
from kvd.cluster.directory import Directory
from kvd.cluster.server import Location
from kvd.daemon.config import load_config
from kvd.protocol.errors import ConfigError
from tests.directory_server import DirectoryServer
from tests.in_process import Node, on_a_loop, soon
from tests.support import eventually, keys_of, loads, save

PASSWORD = "hunter/2"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(directory_module, "_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(directory_module, "_RENEW_SECONDS", 0.1)
    with DirectoryServer() as started:
        yield started


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", path, "-out", path]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    return path


@asynccontextmanager
async def member(url, number, *, password=None, ca_file=None, patience=5, **options):
    async with Node(**options) as node:
        location = Location.parse(url, password, ca_file)
        node.directory = Directory(location, f"127.0.0.1:{number}", f"boot{number}", patience)
        node.publishing = asyncio.create_task(node.directory.publish(node.store))
        try:
            yield node
        finally:
            node.publishing.cancel()
            await asyncio.wait([node.publishing])
            await node.directory.close()


async def finds(node, story, expected, model="m", beyond=0):
    """Waits until the directory names these peers, by port, with these numbers of blocks."""
    async with asyncio.timeout(20):
        while True:
            holders = await node.directory.locate(node.identity(model), keys_of(story, 60), beyond)
            if {holder.address.port: holder.blocks for holder in holders} == expected:
                return
            await asyncio.sleep(0.02)


@on_a_loop
async def test_it_names_the_other_peers_with_the_longest_run(server):
    async with member(server.url, 1) as a, member(server.url, 2) as b, member(server.url, 3) as c:
        for node, count in ((a, 50), (b, 9), (c, 15)):
            await node.save("story", count)
        await finds(b, "story", {1: 48})
        await finds(a, "story", {2: 8, 3: 8})
        await finds(b, "story", {}, model="other")
        await finds(b, "story", {}, beyond=48)
        await a.store.reset(None, None)
        await finds(b, "story", {3: 8})


@on_a_loop
async def test_a_block_is_withdrawn_when_no_tier_has_it(server, tmp_path):
    async with member(server.url, 1, blocks=16, disk=tmp_path) as a, member(server.url, 2) as b:
        await a.save("old", 16, images_from=5)
        await finds(b, "old", {1: 16})
        await a.save("new", 16)
        await finds(b, "new", {1: 16})
        assert a.tier().evicted == 16
        await finds(b, "old", {1: 16})
        await a.store.reset(None, None, only_images=True)
        await finds(b, "old", {1: 4})


@on_a_loop
async def test_a_node_that_publishes_again_and_again_displaces_no_other(server):
    async with (
        member(server.url, 1) as steady,
        member(server.url, 2) as restless,
        member(server.url, 3) as asker,
    ):
        for node in (steady, restless):
            await node.save("p", 4)
        await asyncio.sleep(1)  # entries are ordered by the second
        for n in range(5):
            await restless.save("x", 1, model="other")
            await restless.store.reset(None, "other")
            await restless.save(f"mark{n}", 1)
            await finds(asker, f"mark{n}", {2: 1})
        await finds(asker, "p", {1: 4, 2: 4})


@on_a_loop
async def test_a_dead_nodes_entries_stop_counting_and_all_expire(server, monkeypatch):
    monkeypatch.setattr(server_module, "NODE_SECONDS", 1)
    async with member(server.url, 1) as a, member(server.url, 2) as b:
        await a.save("story", 16)
        await finds(b, "story", {1: 16})
        a.publishing.cancel()
        await finds(b, "story", {})
        with valkey.Valkey("127.0.0.1", server.port) as raw:
            assert [raw.ttl(name) > 0 for name in raw.scan_iter(_type="zset")] == [True] * 5


@on_a_loop
async def test_a_killed_or_frozen_server_costs_only_hits_and_is_refilled(server):
    async with member(server.url, 1) as a, member(server.url, 2, patience=0.2) as b:
        await a.save("before", 16)
        await finds(b, "before", {1: 16})
        server.process.send_signal(signal.SIGSTOP)
        unanswered = b.directory.status.unanswered
        assert await b.directory.locate(b.identity(), keys_of("before", 16)) == []
        assert b.directory.status.unanswered == unanswered + 1
        server.kill()
        await soon(lambda: a.directory.status.fault)
        assert await a.save("meanwhile", 8) == 8
        server.start()
        await finds(b, "before", {1: 16})
        await finds(b, "meanwhile", {1: 8})
        with valkey.Valkey("127.0.0.1", server.port) as raw:
            raw.flushall()
        await finds(b, "before", {1: 16})


@on_a_loop
async def test_a_server_is_refused_for_its_certificate_and_a_node_for_its_password(certificate):
    with DirectoryServer(PASSWORD, certificate) as server:
        for url, password, ca_file, cause in (
            (server.url, PASSWORD, None, "certificate verify failed"),
            (server.url.replace("127.0.0.1", "localhost"), PASSWORD, str(certificate), "mismatch"),
            (server.url, "wrong", str(certificate), "password"),
        ):
            async with member(url, 1, password=password, ca_file=ca_file) as node:
                await soon(lambda node=node: node.directory.status.fault != "not reached yet")
                assert cause in node.directory.status.fault


@pytest.mark.parametrize("in_url", [True, False])
def test_a_daemon_publishes_over_tls_and_keeps_its_password(
    allocate, stack, key_file, certificate, tmp_path, in_url
):
    server = stack.enter_context(DirectoryServer(PASSWORD, certificate))
    cluster = {"directory": server.url, "ca_file": str(certificate)}
    if in_url:
        cluster["directory"] = server.url.replace("//", "//:hunter%2F2@")
    else:
        (tmp_path / "password").write_text(f"{PASSWORD}\n")
        cluster["password_file"] = str(tmp_path / "password")
    daemon = stack.enter_context(ScratchDaemon(peer=loopback_peer(key_file), cluster=cluster))
    cache = allocate(daemon)
    save(cache, "a", 16)

    @on_a_loop
    async def ask():
        async with member(server.url, 1, password=PASSWORD, ca_file=str(certificate)) as node:
            await finds(node, "a", {int(daemon.status().peer.address.split(":")[1]): 16})

    ask()
    server.kill()
    eventually(lambda: daemon.status().directory.fault)
    assert loads(cache, "a", 16)
    said = repr(daemon.status())
    assert daemon.stop() == 0
    assert not any(word in said + daemon.log.read_text() for word in ("hunter", "Traceback"))


@pytest.mark.parametrize(
    "url", ["10.0.0.2:6379", "http://:hunter@h", "valkey://:hunter/2@h", "valkey://h?hunter"]
)
def test_a_mistaken_url_is_refused_without_being_quoted(tmp_path, url):
    with pytest.raises(ConfigError, match=r"cluster\.directory: write") as refusal:
        Location.parse(url)
    (tmp_path / "kvd.toml").write_text("[cluster]\ndirectory = valkey://:hunter@h\n")
    with pytest.raises(ConfigError, match="line 2") as unquoted:
        load_config(tmp_path / "kvd.toml")
    assert "hunter" not in f"{refusal.value} {unquoted.value}"


def test_a_directory_needs_peering(server):
    with (
        pytest.raises(DaemonDeadError, match=r"needs a \[peer\] table"),
        ScratchDaemon(cluster={"directory": server.url}),
    ):
        pass
