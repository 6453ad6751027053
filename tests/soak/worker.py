"""A worker's process. Whatever it finds wrong ends it, with a traceback and the exit code 1."""

import ctypes
import mmap
import os
import random
import signal
import socket
import threading
import time
import traceback
from contextlib import suppress
from functools import partial

import msgspec

from kvd import Client
from kvd.client.connection import Connection
from tests.soak.engine import MOST_TOKENS, SHAPES, ranks_of
from tests.soak.ledger import ASKERS, THREADS
from tests.soak.transfers import Transfers

SLEEP, LEAVE = signal.SIGUSR1, signal.SIGUSR2
_M_MMAP_THRESHOLD = -3


def work(number, runtime_dir, inbox, ledger, seed):
    signal.pthread_sigmask(signal.SIG_BLOCK, [SLEEP, LEAVE])
    threading.excepthook = lambda crash: _die(crash.exc_value)
    # Or malloc keeps the soak's own large arrays for each thread, and that looks like a leak.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 << 10)
    _watch_for_second_ends()
    chance, shape = random.Random(seed), SHAPES[number]
    count = THREADS * MOST_TOKENS // shape.block_size
    client = Client(runtime_dir)
    ranks, blocks = ranks_of(client, shape, count), chance.sample(range(count), count)
    ledger.table[number]["busy"] = 0  # which tells that it is up
    for thread, counts in enumerate(ledger.table[number]):
        own_chance = random.Random(chance.random())
        tell = partial(_tell, inbox, ledger, own_chance)
        transfers = Transfers(client, ranks, blocks[thread::THREADS], own_chance, tell, ledger, counts)
        loop = partial(_ask, ledger) if thread < ASKERS else partial(_answer, inbox)
        threading.Thread(target=loop, args=[transfers], daemon=True).start()
    while signal.sigwait([SLEEP, LEAVE]) == SLEEP:
        client.sleep()  # at level 1 a host cache stays mapped, so the other threads need not stop
        time.sleep(chance.uniform(0, 0.1))
        client.wake()
    for rank in ranks:
        rank.require_untouched(blocks)
    client.close()


def _ask(ledger, transfers):
    while True:
        began = time.monotonic()
        if ledger.running.value:
            transfers.ask()
        if time.monotonic() - began < 0.001:  # paused, or refused at once
            time.sleep(0.02)


def _answer(inbox, transfers):
    while True:
        transfers.answer(*msgspec.msgpack.decode(inbox.recv(1 << 16)))


def _tell(sender, ledger, chance, *message):
    """To any worker. One that is frozen may lose it, as it would a router's request."""
    with suppress(BlockingIOError):
        address = ledger.inbox(chance.randrange(len(SHAPES)))
        sender.sendto(msgspec.msgpack.encode(message), socket.MSG_DONTWAIT, address)


def _watch_for_second_ends():
    """The client would drop them in silence."""
    receive, ended = Connection.receive_results, mmap.mmap(-1, 1 << 28)  # a byte for each id

    def receive_results(connection):
        for result in (results := receive(connection)):
            assert not ended[result.id], f"a request has a result after its end: {result}"
            ended[result.id] = result.last
        return results

    Connection.receive_results = receive_results


def _die(error):
    traceback.print_exception(error)
    os._exit(1)
