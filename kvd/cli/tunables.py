"""Tells glibc to copy KV past the processor's cache.

glibc does so only for copies of many megabytes, and a mover copies one layer of one block at a time. Bytes
that nobody reads soon then push each other through the cache, at two thirds of the speed. glibc reads its
settings only when a process starts.
"""

import os
import sys
from pathlib import Path

_NON_TEMPORAL_FROM_16_KIB = "glibc.cpu.x86_non_temporal_threshold=0x4100"
_NO_REP_MOVSB = "glibc.cpu.x86_rep_movsb_threshold=0x10000000"  # which would take precedence
_DONE = "KVD_TUNED"


def restart_tuned() -> None:
    """Runs this process's command again, under the same pid. The operator's own settings win."""
    # Measured on AMD only. On some of Intel's servers, glibc itself avoids these stores.
    if _DONE not in os.environ and "AuthenticAMD" in Path("/proc/cpuinfo").read_text():
        settings = [
            _NON_TEMPORAL_FROM_16_KIB,
            _NO_REP_MOVSB,
            *filter(None, [os.environ.get("GLIBC_TUNABLES")]),
        ]
        env = os.environ | {"GLIBC_TUNABLES": ":".join(settings), _DONE: "1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], env)
