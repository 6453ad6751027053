"""The standard library's TLS 1.3 beside kvd's records: one lane, the large case's pages, no daemon."""

import socket
import ssl
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kvd.cli.cases import CASES
from kvd.cli.show import table
from kvd.memory.host import HostArena
from kvd.memory.plan import End, runs
from kvd.peer.seals import Gcm
from kvd.peer.wire import Wire
from tests.benchmarks.report import ms

CASE = CASES["large"]


def tls(one, other, source, target, thread):
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    server.minimum_version = ssl.TLSVersion.TLSv1_3
    with tempfile.NamedTemporaryFile() as pem:
        command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=kvd -keyout -"
        subprocess.run(command.split(), stdout=pem, stderr=subprocess.DEVNULL, check=True)
        server.load_cert_chain(pem.name)
        client.load_verify_locations(pem.name)
    accepted = thread.submit(server.wrap_socket, one, server_side=True)
    other, one = client.wrap_socket(other, server_hostname="kvd"), accepted.result()

    def pages(end):
        (offsets, length), memory = runs(end, end.order), np.asarray(end.arena).data
        return (memory[offset : offset + length] for offset in offsets.tolist())

    def send():
        for page in pages(source):
            one.sendall(page)

    def receive():
        for page in pages(target):
            while page:
                page = page[other.recv_into(page) :]

    return send, receive


def records(one, other, source, target, _):
    sending, receiving = (Wire(end, Gcm(bytes(16)), Gcm(bytes(16))) for end in (one, other))
    return lambda: sending.send_kv(source, source.order), lambda: receiving.receive(target)


def compare(rounds):
    shown, layout = table("one lane, large", "time", "speed"), CASE.layout
    blocks = np.random.default_rng().permutation(layout.blocks).reshape(2, -1)
    arena = HostArena.create(layout.nbytes)
    ends = [End(arena, layout, half, (0, layout.layers), (0, layout.heads)) for half in blocks]
    for name, prepare in (("TLS 1.3", tls), ("AES-GCM records", records)):
        with (
            ThreadPoolExecutor(1) as thread,
            socket.create_server(("127.0.0.1", 0)) as port,
            socket.create_connection(port.getsockname()) as one,
            port.accept()[0] as other,
        ):
            (send, receive), times = prepare(one, other, *ends, thread), []
            for _ in range(rounds):
                start, sent = time.perf_counter(), thread.submit(send)
                receive()
                sent.result()
                times.append(time.perf_counter() - start)
        median = statistics.median(times)
        shown.add_row(name, ms(median), f"{CASE.nbytes / median / 1e9:.1f} GB/s")
    return shown
