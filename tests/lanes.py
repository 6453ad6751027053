"""Both ends of a lane in one process."""

import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kvd.peer.seals import Aegis
from kvd.peer.wire import Wire

KEY = bytes(range(16))
ENCRYPTED = partial(Aegis, KEY)


def over_a_lane(source, target, seal=ENCRYPTED):
    one, other = socket.socketpair()
    with ThreadPoolExecutor(1) as thread, one, other:
        sent = thread.submit(Wire(one, seal(), seal()).send_kv, source, target.order)
        Wire(other, seal(), seal()).receive(target)
        sent.result()
