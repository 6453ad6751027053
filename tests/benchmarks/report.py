"""What the benchmarks print with."""

import re
from pathlib import Path

from rich.console import Console

console = Console(width=120, highlight=False)


def private_memory(daemon):
    """What the daemon holds beyond arenas, which are shared memory."""
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) << 10


def ms(seconds):
    return f"{seconds * 1e3:.2f} ms"
