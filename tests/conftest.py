import os
import re
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from kvd import Client
from kvd.cli.scratch import ScratchDaemon, Worker, free_port_pair, loopback_peer
from kvd.peer.keys import write_key_file
from tests.relay import Relay
from tests.support import LAYOUT, RemoteWorker, eventually, holds_nothing

LONG_LEASE = {"lease": 3600, "park_after": 3600}  # outlast any test, so that they hide no leak
CLIENT_SUITE = re.compile(
    r"tests\.test_(async_client|caches|crashes|disk|leases|parking|peers|pull|push|shapes|sleep|store|tensor_dicts)"
)


def pytest_generate_tests(metafunc):
    """Where there is a GPU, the client's tests run on it too. `-k gpu` chooses those runs."""
    has_gpu = torch.cuda.is_available() or os.environ.get("KVD_REQUIRE_GPU")
    chosen = any(mark.args[0] == "device" for mark in metafunc.definition.iter_markers("parametrize"))
    in_suite = CLIENT_SUITE.fullmatch(metafunc.module.__name__) and "device" in metafunc.fixturenames
    if has_gpu and in_suite and not chosen:
        metafunc.parametrize("device", ["cpu", pytest.param("cuda:0", id="gpu")])


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture(scope="session", autouse=True)
def state_directory(tmp_path_factory):
    """Or the daemons of a cluster would note their resets in the machine's own."""
    with patch.dict(os.environ, STATE_DIRECTORY=str(tmp_path_factory.mktemp("state"))):
        yield


@pytest.fixture(scope="session")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "cluster.key"
    write_key_file(path)
    return path


@pytest.fixture(scope="session")
def shared_daemons(key_file):
    with ExitStack() as stack:
        yield [
            stack.enter_context(ScratchDaemon(handoff=LONG_LEASE, peer=loopback_peer(key_file))) for _ in "ab"
        ]


@pytest.fixture
def daemon(shared_daemons):
    """For tests that leave it running. Afterwards it must hold nothing, and have met no bug."""
    yield shared_daemons[0]
    for shared in shared_daemons:
        eventually(lambda shared=shared: holds_nothing(shared) and not shared.status().caches)
        assert "Traceback" not in shared.log.read_text()


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


@pytest.fixture
def allocate(daemon, stack, device):
    """Makes a cache, each with a client of its own."""

    def make(on=daemon, layout=LAYOUT, wait=10, **options):
        client = stack.enter_context(Client(on.runtime_dir, wait=wait))
        cache = client.allocate(layout, **{"model": "m", "device": device} | options)
        cache.client = client
        return cache

    return make


@pytest.fixture
def worker(device):
    """Makes a `RemoteWorker`, for a `with`."""
    return lambda on, layout=LAYOUT: Worker(RemoteWorker, on.runtime_dir, layout, device)


@pytest.fixture(params=["one node", "two nodes"])
def far(request, shared_daemons):
    """The receiver's daemon."""
    return shared_daemons[request.param == "two nodes"]


@pytest.fixture
def start_node(key_file, stack):
    """Starts a daemon for this test alone."""

    def start(lease=3600, **peer):
        return stack.enter_context(
            ScratchDaemon(handoff={"lease": lease}, peer=loopback_peer(key_file) | peer)
        )

    return start


@pytest.fixture
def start_store(stack):
    """Starts a daemon whose RAM tier has room for that many blocks."""

    def start(blocks, layout=LAYOUT, kind=ScratchDaemon, lease=3600, **store):
        store["memory"] = blocks * layout.block_bytes
        return stack.enter_context(kind(store=store, handoff={"lease": lease}))

    return start


@pytest.fixture
def relayed(start_node, stack):
    """Two daemons with a relay between them, which can stop a pull halfway."""

    def start(lease=3600, timeout=30):
        port = free_port_pair()
        relay = stack.enter_context(Relay(port))
        sender = start_node(lease, listen=f"127.0.0.1:{port}", advertise=relay.address, timeout=timeout)
        return SimpleNamespace(relay=relay, sender=sender, receiver=start_node(timeout=timeout))

    return start
