"""Two daemons, each behind a relay, their workers, and the faults that befall them."""

import multiprocessing
import os
import signal
import socket
import time

from kvd import Client
from kvd.cli.scratch import ScratchDaemon, free_port_pair
from kvd.peer.keys import write_key_file
from tests.relay import Relay
from tests.soak import worker
from tests.soak.engine import SHAPES
from tests.support import eventually

LEASE = 2  # and peer.timeout
# Never killed, so that what each fault leaks adds up in them. One worker outlives the other node's daemons.
LASTING_DAEMONS, LASTING_WORKERS = 1, 2
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([worker.__name__])


class Cluster:
    def __init__(self, stack, ledger, chance):
        self._ledger, self._chance = ledger, chance
        self.relays, self.daemons, self.workers, self._inboxes = [], [], {}, []
        write_key_file(key_file := ledger.directory / "cluster.key")
        for node in range(2):
            self.relays.append(relay := stack.enter_context(Relay(port := free_port_pair())))
            addresses = {"listen": f"127.0.0.1:{port}", "advertise": relay.address}
            daemon = ScratchDaemon(
                handoff={"lease": LEASE, "park_after": 0.1},
                store={"memory": "8MiB", "disk": "16MiB", "disk_dir": str(ledger.directory / f"disk-{node}")},
                peer=addresses | {"key_file": str(key_file), "timeout": LEASE},
            )
            self.daemons.append(stack.enter_context(daemon))
        for number in range(len(SHAPES)):
            self._inboxes.append(stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)))
            self._inboxes[number].bind(ledger.inbox(number))
            self._start_worker(number)
            stack.callback(lambda number=number: self.workers[number].kill())

    @property
    def lasting(self):
        daemons = {f"daemon {n}": self.daemons[n].process.pid for n in range(LASTING_DAEMONS)}
        return daemons | {f"worker {n}": self.workers[n].pid for n in range(LASTING_WORKERS)}

    @property
    def faults(self):
        """Each with its weight."""
        return {
            self.kill_daemon: 3,
            self.stop_daemon: 1,
            self.freeze_daemon: 3,
            self.kill_worker: 5,
            self.freeze_worker: 3,
            self.sleep_worker: 2,
            self.cut_link: 4,
            self.stall_link: 1,
            self.flip_bit: 1,
            self.reset_store: 1,
        }

    def require_alive(self):
        for number, process in self.workers.items():
            assert process.is_alive(), f"worker {number} has ended with the code {process.exitcode}"
        for number, daemon in enumerate(self.daemons):
            assert daemon.process.poll() is None, (
                f"daemon {number} has ended: {daemon.log.read_text()[-4000:]}"
            )

    def dismiss_workers(self):
        for number, process in self.workers.items():
            os.kill(process.pid, worker.LEAVE)
            process.join(30)
            assert process.exitcode == 0, f"worker {number} has left with the code {process.exitcode}"

    def kill_daemon(self):
        self.daemons[LASTING_DAEMONS].stop(signal.SIGKILL)
        self.daemons[LASTING_DAEMONS].start()

    def stop_daemon(self):
        assert self.daemons[LASTING_DAEMONS].stop() == 0, "a daemon did not stop cleanly"
        self.daemons[LASTING_DAEMONS].start()

    def freeze_daemon(self):
        self._freeze(self._chance.choice(self.daemons).process.pid)

    def kill_worker(self):
        number = self._chance.randrange(LASTING_WORKERS, len(SHAPES))
        self.workers[number].kill()
        self.workers[number].join()
        assert self.workers[number].exitcode == -signal.SIGKILL, f"worker {number} had ended by itself"
        self._start_worker(number)

    def freeze_worker(self):
        self._freeze(self._chance.choice(self.workers).pid)

    def sleep_worker(self):
        os.kill(self._chance.choice(self.workers).pid, worker.SLEEP)

    def cut_link(self):
        self._chance.choice(self.relays).cut()

    def stall_link(self):
        (relay := self._chance.choice(self.relays)).stop_after(0)
        self._wait_a_while()
        relay.resume()

    def flip_bit(self):
        self._chance.choice(self.relays).flip_a_bit_after(self._chance.randrange(1 << 16))

    def reset_store(self):
        with Client(self._chance.choice(self.daemons).runtime_dir) as client:
            client.reset(tier=self._chance.choice([None, "ram", "disk"])).result()

    def _freeze(self, pid):
        os.kill(pid, signal.SIGSTOP)
        try:
            self._wait_a_while()
        finally:
            os.kill(pid, signal.SIGCONT)

    def _wait_a_while(self):
        """Now and then past the lease, the peers' time-out and the clients' heartbeats."""
        time.sleep(self._chance.choice([0.05, 0.2, 0.5, LEASE + 1]))

    def _start_worker(self, number):
        busy = self._ledger.table[number]["busy"]
        busy[:], busy[0] = 0, -1
        runtime_dir, seed = self.daemons[number % 2].runtime_dir, self._chance.getrandbits(64)
        arguments = number, runtime_dir, self._inboxes[number], self._ledger, seed
        self.workers[number] = _processes.Process(target=worker.work, args=arguments, daemon=True)
        self.workers[number].start()
        eventually(lambda: busy[0] >= 0 or not self.workers[number].is_alive(), 60)
