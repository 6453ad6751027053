"""`kvd serve`, with a fault that strikes on SIGUSR1: `python -m tests.faulty FAULT serve ...`."""

import asyncio
import signal
import sys
import threading

from kvd.cli import main
from kvd.daemon import runtime
from kvd.daemon.daemon import Daemon

_mailboxes = []


async def stuck_mover(daemon):
    """One of several: the others go on."""
    await daemon._movers.run(iter([threading.Event().wait]), 0)


async def dead_actor(daemon):
    daemon._supervisor._tasks["leases"].cancel()


async def deaf_actor(daemon):
    """It runs, but its socket no longer wakes it."""
    (mailbox,) = (box for box in _mailboxes if box._socket.last_endpoint.endswith(b"kvd_input_socket"))
    mailbox._stop()


async def crashing_actor(daemon):
    async def crash():
        raise RuntimeError("the original cause")

    daemon._supervisor.start("doomed", crash)


async def stuck_loop(daemon):
    threading.Event().wait()


if __name__ == "__main__":
    fault, run, bind = globals()[sys.argv[1]], Daemon.run, runtime.bind_router

    def remembering_bind(*arguments, **options):
        _mailboxes.append(bind(*arguments, **options))
        return _mailboxes[-1]

    async def run_with_fault(daemon):
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGUSR1, lambda: loop.create_task(fault(daemon)))
        return await run(daemon)

    Daemon.run, runtime.bind_router = run_with_fault, remembering_bind
    main(sys.argv[2:])
