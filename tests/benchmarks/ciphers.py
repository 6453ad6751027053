"""The floors of a hand-off over TCP: two processes move a case's pages on lanes, with no daemon."""

import multiprocessing
import socket
import ssl
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np

from kvd.cli.show import table
from kvd.daemon.config import PeerConfig
from kvd.memory.host import HostArena
from kvd.memory.plan import End, runs
from kvd.peer.lanes import wake_without_preempting
from kvd.peer.opening import hand_to_thread
from kvd.peer.seals import BATCH_BYTES, KEY_BYTES, Aegis, Checksum
from kvd.peer.stream import Stream
from kvd.peer.wire import Wire
from tests.benchmarks.report import ms

LANES = PeerConfig("", "").lanes
WARM_UP_ROUNDS = 2


def pages(end):
    (offsets, length), memory = runs(end, end.order), np.asarray(end.arena).data
    return [memory[offset : offset + length] for offset in offsets.tolist()]


def bare(connection, sending):
    """Nothing but `sendmsg` and `recvmsg_into`."""
    stream = Stream(connection)

    def move(end):
        views, each = pages(end), BATCH_BYTES // end.page_bytes
        for first in range(0, len(views), each):
            (stream.send if sending else stream.fill)(views[first : first + each])

    return move


def records(seal, connection, sending):
    wire = Wire(connection, seal(), seal())
    return lambda end: wire.send_kv(end, end.order) if sending else wire.receive(end)


def tls(pem, connection, sending):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if sending else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_cert_chain(pem)
    context.load_verify_locations(pem)
    secured = context.wrap_socket(connection.dup(), sending, server_hostname=None if sending else "kvd")

    def move(end):
        for page in pages(end):
            while page:
                page = page[(secured.send if sending else secured.recv_into)(page) :]

    return move


def one_side(case, way, connections, rounds, sending):
    """The median time from the receiver's word to its last byte."""
    layout, times = case.layout, []
    arena, moves = HostArena.create(layout.nbytes), [way(connection, sending) for connection in connections]

    def lane(connection, move, blocks):
        connection.recv(1) if sending else connection.send(b"!")
        move(End(arena, layout, blocks, (0, layout.layers), (0, layout.heads)))

    with ThreadPoolExecutor(LANES, initializer=wake_without_preempting) as threads:
        for _ in range(WARM_UP_ROUNDS + rounds):
            blocks = np.random.default_rng().permutation(layout.blocks)[: case.blocks]
            start = time.perf_counter()
            list(threads.map(lane, connections, moves, np.array_split(blocks, min(LANES, case.blocks))))
            times.append(time.perf_counter() - start)
    return statistics.median(times[WARM_UP_ROUNDS:])


def time_lanes(case, way, rounds):
    with ExitStack() as stack:
        port = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        dialled = [stack.enter_context(socket.create_connection(port.getsockname())) for _ in range(LANES)]
        accepted = [stack.enter_context(port.accept()[0]) for _ in dialled]
        for connection in dialled + accepted:
            hand_to_thread(connection, 30, dialling=connection in dialled)
        arguments = case, way, accepted, rounds, True
        (sender := multiprocessing.get_context("fork").Process(target=one_side, args=arguments)).start()
        stack.callback(sender.join)
        stack.callback(sender.kill)
        return one_side(case, way, dialled, rounds, False)


def compare(cases, rounds):
    with tempfile.NamedTemporaryFile() as pem:
        command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=kvd -keyout -"
        subprocess.run(command.split(), stdout=pem, stderr=subprocess.DEVNULL, check=True)
        ways = {
            "bare": bare,
            "records, in the clear": partial(records, Checksum),
            "records, encrypted": partial(records, partial(Aegis, bytes(KEY_BYTES))),
            "TLS 1.3": partial(tls, pem.name),
        }
        shown = table("lanes alone", *ways)
        for case in cases:
            shown.add_row(case.name, *(ms(time_lanes(case, way, rounds)) for way in ways.values()))
    return shown
