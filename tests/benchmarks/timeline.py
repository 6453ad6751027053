"""Where the time of a tiny transfer goes. Run as a module, this is `kvd` with a clock on some functions."""

import atexit
import json
import secrets
import sys
import time
from bisect import bisect
from collections import defaultdict
from pathlib import Path

import numpy as np

from kvd.cli import main
from kvd.cli.benchmark import KvdSide, median_seconds
from kvd.cli.cases import CASES
from kvd.cli.scratch import ScratchDaemon, Worker
from kvd.cli.show import table
from kvd.client.calls import Call
from kvd.client.connection import Connection
from kvd.daemon.doors import Input
from kvd.daemon.session import Session
from kvd.memory import movers
from kvd.memory.queue import Job, SliceQueue

ROUNDS, TINY = 300, CASES["tiny"]
# Each stage ends when its function is next called. All processes read the same clock.
STAGES = {
    "the client checks and encodes": (Connection, "send"),
    "through ZMQ's two threads to the loop": (Input, "take"),
    "the loop decodes, pins and plans": (SliceQueue, "run"),
    "a mover wakes": (movers, "copy_on_host"),
    "the copy, until the loop is awake": (Job, "end"),
    "the loop ends the request": (Session, "send"),
    "through ZMQ's two threads to the client's": (Call, "finish"),
}
calls = defaultdict(list)  # by stage, the times in this process


def clock_the_stages():
    def clocked(function, times):
        def call(*arguments):
            times.append(time.perf_counter())
            return function(*arguments)

        return call

    for stage, (owner, name) in STAGES.items():
        setattr(owner, name, clocked(getattr(owner, name), calls[stage]))


class ClockedDaemon(ScratchDaemon):
    def launch(self, command, log):
        return super().launch([sys.executable, "-m", __name__, *command[3:]], log)


class ClockedSide(KvdSide):
    def __init__(self, *arguments):
        clock_the_stages()
        super().__init__(*arguments)
        self.spans = defaultdict(list)

    def timed(self, operation, *arguments):
        start = time.perf_counter()
        getattr(self.cache, operation)(*arguments).result()
        self.spans[operation].append((start, time.perf_counter()))
        return 0

    def report(self):
        return self.spans, calls


def microseconds_by_stage(spans, times):
    rows = []
    for start, end in spans:
        row = [start]
        for stage in STAGES:
            row.append(times[stage][bisect(times[stage], row[-1])])
        rows.append([*np.diff([*row, end]), end - start])
    return np.median(rows, axis=0) * 1e6


def timeline():
    with ClockedDaemon(store={"memory": "16MiB"}) as daemon:
        with (
            Worker(ClockedSide, TINY, daemon.runtime_dir) as sender,
            Worker(ClockedSide, TINY, daemon.runtime_dir) as receiver,
        ):

            def pull(source, target):
                return receiver.call("timed", "pull", sender.call("offer", source), target)

            def save_and_load(source, target):
                sender.call("timed", "save", keys := [secrets.token_bytes(32)], source)
                return receiver.call("timed", "load", keys, target)

            for move in (pull, save_and_load):
                median_seconds(TINY, sender, receiver, move, ROUNDS)
            reports = receiver.call("report"), sender.call("report")
        daemon.stop()
        in_daemon = json.loads((daemon.runtime_dir / "calls.json").read_text())
    columns = {
        operation: microseconds_by_stage(spans, {stage: own[stage] or in_daemon[stage] for stage in STAGES})
        for by_operation, own in reports
        for operation, spans in by_operation.items()
    }
    shown = table("microseconds of a tiny", *columns)
    for stage, *cells in zip([*STAGES, "the caller wakes", "all"], *columns.values(), strict=True):
        shown.add_row(stage, *(f"{cell:.0f}" for cell in cells))
    return shown


if __name__ == "__main__":
    clock_the_stages()
    atexit.register(lambda: Path(sys.argv[-1], "calls.json").write_text(json.dumps(calls)))
    main()
