"""Messages that are almost right, and a daemon with a cap on its memory to send them to."""

import math
import resource
from contextlib import contextmanager

import msgspec
import psutil
import zmq
from hypothesis import note, settings
from hypothesis import strategies as st

from kvd.cli.scratch import ScratchDaemon
from kvd.client.connection import Connection
from kvd.protocol.codec import encode
from kvd.protocol.paths import Sockets

SPARE_BYTES = 512 << 20
# One draw, before the test begins: hypothesis may drop an example at any draw, and leave its requests open.
chances = st.randoms(use_true_random=True)
_NUMBERS = [
    0,
    1,
    2,
    3,
    5,
    63,
    64,
    -1,
    2**20,
    2**20 + 1,
    2**31 - 1,
    2**31,
    2**32,
    2**63 - 1,
    2**64 - 1,
    -(2**63),
]
# No text here is an address, so a spoilt ticket makes nobody dial.
_EDGES = {
    int: _NUMBERS,
    float: [0.0, -1.0, 1e-300, 1e300, math.inf, math.nan],
    str: ["", "x", "0" * 32, "\0\n\x1b[2J", "é" * 300, "cuda:99999999999", "%s {0}"],
    bytes: [b"", b"\0", bytes(4), bytes(8), b"\xff" * 4, b"\xff" * 33, bytes(400)],
    list: [[], [0], [[]], [1, 0], [0, 0, 0]],
    dict: [{}, {"": ""}],
    bool: [False, True],
}
_ANYTHING = [None, *(value for values in _EDGES.values() for value in values)]


def seeded(examples):
    return settings(deadline=None, derandomize=True, database=None, max_examples=examples)


def plain(message):
    return msgspec.msgpack.decode(encode(message))


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


def spoil(chance, message, keep=("type", "id")):
    """A plain copy in which up to two values, at any depth, are gone, doubled, extreme or of another type."""
    message = plain(message)
    for _ in range(chance.choice([0, 1, 1, 2])):
        if not (places := [place for place in _places(message) if place[1] not in keep]):
            break
        parent, key = chance.choice(places)
        how, old = chance.choice(["extreme"] * 5 + ["anything", "gone", "doubled"]), parent[key]
        if how == "gone":
            del parent[key]
        elif how == "doubled" and isinstance(old, list | bytes):
            parent[key] = plain(old * 2)
        else:
            choices = _EDGES.get(type(old), _ANYTHING) if how == "extreme" else _ANYTHING
            parent[key] = plain(chance.choice(choices))
    note(message)
    return message


def garble(chance, raw):
    """Some bytes in place of others."""
    start = chance.randrange(len(raw))
    note(garbled := raw[:start] + chance.randbytes(chance.randrange(4)) + raw[start + chance.randrange(4) :])
    return garbled


@contextmanager
def capped_daemon(**tables):
    """Afterwards it must be the same process, and have met no bug."""
    with ScratchDaemon(**{"store": {"memory": "1MiB"}} | tables) as daemon:
        most = psutil.Process(daemon.process.pid).memory_info().data + SPARE_BYTES
        resource.prlimit(daemon.process.pid, resource.RLIMIT_DATA, (most, most))
        yield daemon
        require_sound(daemon)


def require_sound(daemon):
    log = daemon.log.read_text()
    assert daemon.process.poll() is None and "Traceback" not in log, log[-3000:]


@contextmanager
def raw_client(daemon):
    """A client's sockets, with none of the client's own checks."""
    with zmq.Context() as context:
        connection = Connection(context, Sockets(daemon.runtime_dir))
        try:
            connection.output.rcvtimeo = connection.health.rcvtimeo = 30_000
            connection.memory.settimeout(30)
            assert connection.receive_results() == []
            yield connection
        finally:
            connection.close()
