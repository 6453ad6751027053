"""The daemon against systemd's protocol. tests/with_systemd runs the real thing."""

import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvd import DaemonDeadError, KvdError
from kvd.cli.scratch import ScratchDaemon, free_port_pair, loopback_peer
from kvd.client.probe import check_health
from kvd.protocol.paths import Sockets
from tests.prometheus import get
from tests.relay import Relay
from tests.service_manager import ManagedDaemon
from tests.support import ALL, BIG, eventually, fill, holds, offered
from tests.test_cli import kvd


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("stuck_mover", "a mover did not answer"),
        ("dead_actor", "the leases actor did not answer"),
        ("deaf_actor", "the input actor did not answer"),
        (None, "the memory actor failed its check: FileNotFoundError"),
    ],
)
def test_a_half_dead_daemon_fails_the_probe_and_starves_the_watchdog(stack, fault, cause):
    listen = f"127.0.0.1:{free_port_pair()}"
    daemon = stack.enter_context(ManagedDaemon(watchdog=0.8, fault=fault, http={"listen": listen}))
    stack.callback(daemon.stop, signal.SIGKILL)
    eventually(lambda: daemon.notices().count("WATCHDOG=1") >= 2)
    assert daemon.notices().count("READY=1") == 1
    if fault:
        daemon.process.send_signal(signal.SIGUSR1)
    else:
        Sockets(daemon.runtime_dir).memory.unlink()
    eventually(lambda: cause in daemon.log.read_text())
    fed = daemon.notices()
    with ThreadPoolExecutor() as pool:
        over_http = pool.map(get, [f"http://{listen}/{path}" for path in ("healthz", "readyz", "metrics")])
        done = kvd("health", "--timeout", 1.5, "--runtime-dir", daemon.runtime_dir)
    assert done.returncode == 1
    assert re.fullmatch(f"unhealthy: {cause}[^;\n]*\n", done.stdout)
    *probes, (_, metrics) = over_http
    assert [(status, text.startswith(f"unhealthy: {cause}")) for status, text in probes] == [(503, True)] * 2
    assert "\nkvd_healthy 0.0" in metrics
    assert daemon.notices() == fed


def test_a_daemon_that_cannot_start_never_says_that_it_is_ready(stack):
    daemon = stack.push(ManagedDaemon(http={"listen": "no port"}))
    with pytest.raises(DaemonDeadError, match=r"http\.listen"):
        daemon.start()
    assert daemon.notices() == []


def test_an_abort_by_the_watchdog_logs_where_the_loop_was_stuck(stack):
    daemon = stack.enter_context(ManagedDaemon(fault="stuck_loop"))
    daemon.process.send_signal(signal.SIGUSR1)
    with pytest.raises(DaemonDeadError, match="did not answer"):
        check_health(Sockets(daemon.runtime_dir), 0.5)
    daemon.stop(signal.SIGABRT)
    assert "in stuck_loop" in daemon.log.read_text()


@pytest.fixture
def stalled_pull(allocate, key_file, stack):
    """Stops a pull between two daemons halfway, and sends SIGTERM to one of them."""

    def start(side, drain):
        port = free_port_pair()
        relay = stack.enter_context(Relay(port))
        relayed = {"listen": f"127.0.0.1:{port}", "advertise": relay.address}
        nodes = {}
        for name, peer in (("sender", relayed), ("receiver", {})):
            peer = loopback_peer(key_file) | {"timeout": 100} | peer
            service = {"drain": drain if name == side else 0}
            nodes[name] = stack.enter_context(ManagedDaemon(peer=peer, service=service))
        caches = {name: allocate(node, BIG) for name, node in nodes.items()}
        ticket = offered(caches["sender"], ALL[:32])
        relay.stop_after(4 << 20)
        pull = caches["receiver"].pull(ticket, ALL[:32])
        eventually(lambda: relay.stopped)
        nodes[side].process.terminate()
        eventually(lambda: "STOPPING=1" in nodes[side].notices())
        return nodes[side], relay, caches, pull, caches["sender"].finished(ticket)

    return start


@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_sigterm_lets_a_pull_finish_and_refuses_new_transfers(stalled_pull, side):
    daemon, relay, caches, pull, offer = stalled_pull(side, drain=600)
    assert "EXTEND_TIMEOUT_USEC=630000000" in daemon.notices()
    with pytest.raises(DaemonDeadError, match="takes no new transfers"):
        caches[side].offer([63])
    with pytest.raises(DaemonDeadError, match="is stopping"):
        check_health(Sockets(daemon.runtime_dir), 10)
    time.sleep(0.3)  # a daemon that did not wait would be gone by now
    relay.resume()
    assert (pull.exception(), offer.exception()) == (None, None)
    assert holds(caches["receiver"], ALL[:32], "a")
    assert daemon.process.wait(30) == 0


@pytest.mark.parametrize(("drain", "second_signal"), [(0.3, False), (600, True)])
def test_the_deadline_or_a_second_signal_ends_the_drain(stalled_pull, drain, second_signal):
    daemon, _, _, pull, _ = stalled_pull("receiver", drain)
    if second_signal:
        daemon.process.terminate()
    assert daemon.process.wait(30) == 0
    assert isinstance(pull.exception(), KvdError)
    assert ('"abandoned": 1' in daemon.log.read_text()) != second_signal


def test_a_push_that_is_half_computed_goes_on_during_the_drain(allocate, stack):
    daemon = stack.enter_context(ManagedDaemon(service={"drain": 600}))
    sender, receiver = allocate(daemon), allocate(daemon)
    fill(sender, [1, 2], "a")
    ticket = receiver.expect([3, 4])
    push = sender.push(ticket, [1, 2], layers=1)
    eventually(lambda: daemon.status().operations["push"].submitted)
    daemon.process.terminate()
    eventually(lambda: daemon.status().draining)
    sender.advance(ticket)
    assert (push.exception(), receiver.finished(ticket).exception()) == (None, None)
    assert holds(receiver, [3, 4], "a")
    assert daemon.process.wait(30) == 0


def test_an_offer_that_nobody_reads_does_not_delay_a_stop(allocate, stack):
    daemon = stack.enter_context(ScratchDaemon(service={"drain": 600}))
    allocate(daemon).offer([1])
    daemon.process.terminate()
    assert daemon.process.wait(20) == 0
