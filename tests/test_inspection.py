"""Looking into a running daemon: `kvd explain`, `kvd top`, logs, spans and profiles."""

import json
import os
import pty
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import zmq
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from kvd.cli.scratch import ScratchDaemon
from kvd.client.calls import Call
from kvd.client.connection import Connection
from kvd.client.probe import ask, start_profile, stop_profile
from kvd.daemon import profiler
from kvd.daemon.journal import Journal
from kvd.daemon.tracing import parse_traceparent
from kvd.protocol.messages import AreYouReady, Load, Offer, Ready, Save
from kvd.protocol.paths import Sockets
from tests.support import ALL, BIG, eventually
from tests.test_cli import kvd, refusal

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{SPAN}-01"
REQUEST = "router_cmpl-7\x1b[2J\x9b\n-0-a1b2"


@pytest.fixture
def serve_request(allocate, stack):
    """As an engine would for one request: a save, a load that fails, and an offer that stays open."""

    def serve(daemon, traceparent=TRACEPARENT):
        handle, labels = allocate(daemon).handle, {"request_id": REQUEST, "traceparent": traceparent}
        connection = Connection(stack.enter_context(zmq.Context()), Sockets(daemon.runtime_dir))
        stack.callback(connection.close)
        connection.receive_results()
        for request in (
            Save(1, [handle], [b"explained"], bytes(4), 0, **labels),
            Load(2, handle, [b"explained"], bytes(4), 0, **labels),  # not this connection's cache
            Offer(3, [handle], bytes(4), b"", **labels),
        ):
            connection.send(Call(request))
            (result,) = connection.receive_results()
        return handle, result.value.shards[0].secret

    return serve


class Terminal:
    def __init__(self):
        self._near, self.fd = pty.openpty()
        self.shown = b""
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        while True:
            self.shown += os.read(self._near, 1 << 16)


def test_explain_tells_a_requests_story_from_a_part_of_its_id(serve_request, stack):
    daemon = stack.enter_context(ScratchDaemon())
    secrets, where = serve_request(daemon), ("--runtime-dir", daemon.runtime_dir)
    plain, as_json = kvd("explain", "cmpl-7", *where).stdout, kvd("explain", TRACE, "--json", *where).stdout
    header, save, load, offer = plain.splitlines()
    assert header == f"request {REQUEST!r}, trace {TRACE}"
    assert save.endswith("ms, 1.5 KiB")
    assert load.endswith("InvalidRequestError: the cache is closed, or is not this client's")
    assert offer.endswith("offer   under way")
    assert [step["operation"] for step in json.loads(as_json)["steps"]] == ["save", "load", "offer"]
    assert "remembers no transfer for 'cmpl-8'" in refusal("explain", "cmpl-8", *where)

    log = daemon.log.read_text()
    (failed,) = (line for line in map(json.loads, log.splitlines()) if line["event"] == "request failed")
    assert (failed["request_id"], failed["trace_id"], failed["parent_span_id"]) == (REQUEST, TRACE, SPAN)
    for text in (plain, as_json, log):
        assert not any(raw in text for raw in (*secrets, "\x1b", "\x9b"))


def test_the_history_is_bounded():
    journal = Journal()
    for number in range(20_000):
        journal.began(request := Offer(1, ["h"], b"", b"", request_id=f"<{number}>"))
        journal.ended(request, None, 0)
    story = journal.story("<")
    assert (len(story.steps), story.left_out, story.steps[-1].request_id) == (200, 16_184, "<19999>")
    assert not journal.story("<0>").steps


def test_logs_on_a_terminal_are_readable_and_hold_no_raw_text_or_secret(serve_request, stack):
    class OnTerminal(ScratchDaemon):
        def launch(self, command, _):
            return subprocess.Popen([*command, "--log-level", "debug"], stderr=terminal.fd)

    terminal = Terminal()
    secrets = serve_request(stack.enter_context(OnTerminal()))
    eventually(lambda: b"request failed" in terminal.shown)
    text = terminal.shown.decode()
    assert "transfer done" in text
    assert repr(REQUEST) in text
    assert not any(raw in text for raw in (*secrets, "\x1b[2J", "\x9b", '"event"'))


@pytest.mark.parametrize(
    ("header", "valid"),
    [
        (TRACEPARENT, True),
        (f"01-{TRACE}-{SPAN}-00-later", True),
        (f"{TRACEPARENT}-later", False),
        (f"ff-{TRACE}-{SPAN}-01", False),
        (f"00-{'0' * 32}-{SPAN}-01", False),
        (f"00-{TRACE}-{'0' * 16}-01", False),
        (TRACEPARENT.upper(), False),
        (f"{TRACEPARENT}\n", False),
    ],
)
def test_only_valid_trace_headers_count(header, valid):
    assert parse_traceparent(header) == ((TRACE, SPAN) if valid else None)


def test_sampled_transfers_become_spans_under_the_callers(serve_request, stack, daemon):
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            spans.extend(sent.resource_spans[0].scope_spans[0].spans)
            self.send_response(200)
            self.end_headers()

    collector = stack.enter_context(HTTPServer(("127.0.0.1", 0), Collector))
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    stack.callback(collector.shutdown)
    traced = stack.enter_context(
        ScratchDaemon(tracing={"endpoint": f"http://127.0.0.1:{collector.server_port}"})
    )
    for which, tracing in ((traced, True), (daemon, False)):
        assert ask(Sockets(which.runtime_dir).data, AreYouReady(), Ready, 10).tracing == tracing
    for traceparent in (TRACEPARENT, f"00-{TRACE}-{SPAN}-00", "nonsense"):
        serve_request(traced, traceparent)
    traced.stop()
    failed = {span.name: span.status.code == span.status.STATUS_CODE_ERROR for span in spans}
    assert (len(spans), failed) == (3, {"kvd.save": False, "kvd.load": True, "kvd.offer": True})
    for span in spans:
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, SPAN)
        assert span.start_time_unix_nano < span.end_time_unix_nano


def events_of(trace):
    """Checks that each thread's calls nest, and that every transfer ends."""
    events, depth = json.loads(trace)["traceEvents"], Counter()
    for event in events:
        track = event["id2"]["local"] if "id2" in event else event["tid"]
        depth[track] += {"B": 1, "b": 1, "E": -1, "e": -1}.get(event["ph"], 0)
        assert depth[track] >= 0
    assert not any(depth.values())
    return events


def test_a_profile_shows_transfers_and_what_the_movers_did(allocate, daemon, tmp_path):
    cache, where, file = allocate(layout=BIG), ("--runtime-dir", daemon.runtime_dir), tmp_path / "trace.json"
    assert "no profile is running" in refusal("profile", "stop", file, *where)
    assert kvd("profile", "start", *where).returncode == 0
    assert "running already" in refusal("profile", "start", *where)
    for _ in range(40):
        cache.pull(cache.offer(ALL[:32]), ALL[32:]).result()
    assert "No such file" in refusal("profile", "stop", tmp_path / "absent/trace.json", *where)
    assert kvd("profile", "stop", file, *where).returncode == 0
    events = events_of(file.read_bytes())
    pulls = [event["args"]["bytes"] for event in events if (event["ph"], event["name"]) == ("b", "pull")]
    assert pulls == [32 * BIG.block_bytes] * 40
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    copiers = {names[event["tid"]] for event in events if event["name"].startswith("copy (")}
    assert copiers
    assert all(name.startswith("mover") for name in copiers)
    assert cache.handle not in file.read_text()

    start_profile(Sockets(daemon.runtime_dir), 10)
    assert "pull" not in {event["name"] for event in events_of(stop_profile(Sockets(daemon.runtime_dir), 10))}


def test_a_forgotten_profile_ends_by_itself(monkeypatch):
    monkeypatch.setattr(profiler, "_MOST_SECONDS", 0.05)
    recording = profiler._Recording()
    eventually(lambda: "profiler" not in [thread.name for thread in threading.enumerate()])
    assert any("reached its limit" in event["name"] for event in events_of(recording.finish()))


def test_top_shows_rates_and_outlives_a_restart(allocate, stack):
    daemon, terminal, done = stack.enter_context(ScratchDaemon()), Terminal(), threading.Event()
    cache, where = allocate(daemon, model="\x1b]0;title"), ("--runtime-dir", daemon.runtime_dir)

    def work():
        while not done.is_set():
            cache.pull(cache.offer([1]), [2]).result()

    with ThreadPoolExecutor() as pool:
        pool.submit(work)
        view = kvd("top", "--interval", 0.3, *where).stdout
        done.set()
    rates = {line.split()[0]: line.split()[2] for line in view.splitlines() if len(line.split()) > 2}
    assert (float(rates["pull"].replace(",", "")) > 0, rates["save"]) == (True, "0.0")

    # A test run in a shell's background would pass on that it ignores Ctrl-C.
    command = ["env", "--default-signal=INT", sys.executable, "-m", "kvd", "top", "--interval", "0.1", *where]
    top = stack.enter_context(
        subprocess.Popen(command, stdout=terminal.fd, env=os.environ | {"TERM": "xterm"})
    )
    stack.callback(top.kill)
    eventually(lambda: b"\\x1b]0;title" in terminal.shown)
    daemon.stop()
    eventually(lambda: b"trying" in terminal.shown)
    pid = daemon.start().process.pid
    eventually(lambda: b"pid %d" % pid in terminal.shown)
    top.send_signal(signal.SIGINT)
    assert top.wait() == 0
    assert b"\x1b]0;title" not in terminal.shown
