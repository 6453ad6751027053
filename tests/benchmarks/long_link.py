"""The lanes beside iperf3, between two network namespaces with 2 ms of delay each way. Needs root.

Not every kernel has netem, so the link is a process that carries IP packets between two TUN devices. TCP sees
the delay, as it would not through a relay of streams. That process takes a good part of a core.
"""

import fcntl
import json
import math
import multiprocessing
import os
import select
import struct
import subprocess
import tempfile
import time
from collections import deque
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kvd.cli.benchmark import time_kvd
from kvd.cli.cases import CASES
from kvd.cli.scratch import ScratchDaemon
from kvd.cli.show import table
from kvd.daemon.config import PeerConfig
from kvd.peer.keys import write_key_file

DELAY = 0.002
RATES = {"5 Gbit/s": 5e9 / 8, "as fast as it goes": math.inf}
HOSTS = "10.77.0.1", "10.77.0.2"
CASE = CASES["large"]
LANES = PeerConfig("", "").lanes
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_MTU = 65000
_MOST_PACKETS = 1024  # on their way, in each direction


def inside(namespace, *command):
    return ["ip", "netns", "exec", namespace, *command]


class DaemonInside(ScratchDaemon):
    def __init__(self, namespace, **tables):
        super().__init__(**tables)
        self.namespace = namespace

    def launch(self, command, log):
        return super().launch(inside(self.namespace, *command), log)


def carry(devices, rate):
    queues = {device: deque() for device in devices}
    free_at = dict.fromkeys(devices, 0)
    while True:
        due = [queue[0][0] for queue in queues.values() if queue]
        select.select(devices, [], [], max(0, min(due) - time.monotonic()) if due else None)
        for source, target in (devices, devices[::-1]):
            queue = queues[source]
            with suppress(BlockingIOError):
                for _ in range(16):
                    packet = os.read(source, _MTU)
                    if len(queue) < _MOST_PACKETS:
                        free_at[source] = max(free_at[source], time.monotonic()) + len(packet) / rate
                        queue.append((free_at[source] + DELAY, packet))
            while queue and queue[0][0] <= time.monotonic():
                os.write(target, queue.popleft()[1])


@contextmanager
def long_link(rate):
    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    names, devices = [f"kvd{os.getpid()}{side}" for side in "ab"], []
    with ExitStack() as stack:
        for name, host in zip(names, HOSTS, strict=True):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            devices.append(device := os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
            stack.callback(os.close, device)
            fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
            ip(f"link set {name} netns {name}")
            ip(f"-n {name} address add {host}/24 dev {name}")
            ip(f"-n {name} link set {name} mtu {_MTU} up")
        carrier = multiprocessing.get_context("fork").Process(target=carry, args=(devices, rate))
        carrier.start()
        stack.callback(carrier.join)
        stack.callback(carrier.kill)
        yield names


def iperf3(names, streams):
    serve = inside(names[1], "iperf3", "--server", "--one-off", "--forceflush", "--bind", HOSTS[1])
    with subprocess.Popen(serve, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        options = f"--client {HOSTS[1]} --parallel {streams} --omit 1 --time 2 --json"
        try:
            report = json.loads(subprocess.check_output(inside(names[0], "iperf3", *options.split())))
        finally:
            server.kill()
    return report["end"]["sum_received"]["bits_per_second"] / 8


def lanes(names, encrypt, rounds):
    with ExitStack() as stack:
        write_key_file(key := Path(stack.enter_context(tempfile.TemporaryDirectory()), "cluster.key"))
        peer = {"key_file": str(key), "encrypt": encrypt}
        pair = [
            stack.enter_context(DaemonInside(name, peer=peer | {"listen": f"{host}:7420"}))
            for name, host in zip(names, HOSTS, strict=True)
        ]
        return CASE.nbytes / time_kvd(CASE, *pair, rounds)


def compare(rounds):
    shown = table("2 ms each way, large", "iperf3", "kvd", "of iperf3", "in the clear", "of iperf3")
    for name, rate in RATES.items():
        with long_link(rate) as names:
            best = max(iperf3(names, streams) for streams in (1, LANES))
            ours = [lanes(names, encrypt, rounds) for encrypt in (True, False)]
        compared = (cell for speed in ours for cell in (f"{speed / 1e9:.2f} GB/s", f"{speed / best:.0%}"))
        shown.add_row(name, f"{best / 1e9:.2f} GB/s", *compared)
    return shown
