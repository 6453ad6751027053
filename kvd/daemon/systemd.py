"""Talks to systemd, as sd_notify(3) and sd_listen_fds(3) describe it. Without systemd, a no-op."""

import asyncio
import os
import socket
from array import array
from collections.abc import Awaitable, Callable

import structlog

log = structlog.get_logger()

_FIRST_FD = 3
_CHECKS_PER_PERIOD = 4  # so that one slow check does not cost the daemon its life


class DescriptorStore:
    def inherited(self) -> dict[str, int]:
        """What the last daemon of this service gave to `keep`."""
        if os.environ.get("LISTEN_PID") != str(os.getpid()):
            return {}
        names = os.environ.get("LISTEN_FDNAMES", "").split(":")[: int(os.environ.get("LISTEN_FDS", 0))]
        return {name: fd for fd, name in enumerate(names, _FIRST_FD)}

    def keep(self, name: str, fd: int) -> None:
        _notify(f"FDSTORE=1\nFDNAME={name}\nFDPOLL=0", fd)

    def drop(self, name: str) -> None:
        _notify(f"FDSTOREREMOVE=1\nFDNAME={name}")


async def announce_ready() -> None:
    await asyncio.to_thread(_notify, "READY=1")


async def announce_stopping(within_seconds: float) -> None:
    await asyncio.to_thread(_notify, f"STOPPING=1\nEXTEND_TIMEOUT_USEC={int(within_seconds * 1e6)}")


def watchdog_period() -> float | None:
    """The seconds without a sign of life after which systemd kills this process."""
    if os.environ.get("WATCHDOG_PID", str(os.getpid())) != str(os.getpid()):
        return None
    return int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6 or None


async def feed_watchdog(period: float, find_fault: Callable[[float], Awaitable[str | None]]) -> None:
    pause = period / _CHECKS_PER_PERIOD
    while True:
        if fault := await find_fault(pause):
            log.error("unhealthy, so the watchdog is not fed", cause=fault)
        else:
            await asyncio.to_thread(_notify, "WATCHDOG=1")
        await asyncio.sleep(pause)


def _notify(message: str, *fds: int) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    if address.startswith("@"):
        address = f"\0{address[1:]}"
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.settimeout(5)
        try:
            manager.sendmsg([message.encode()], rights, 0, address)
        except OSError as error:
            log.warning("cannot reach systemd", cause=str(error))
