"""What the workers and their conductor share. It has no lock, since a worker may be killed anywhere."""

import multiprocessing
import re
from collections import Counter

import numpy as np

from tests.soak.engine import SHAPES

ASKERS, ANSWERERS = 3, 6  # threads in each worker
THREADS = ASKERS + ANSWERERS
KINDS = "pulls", "pushes", "saves", "loads"
COLUMNS = *KINDS, "bytes", "parked", "aborted", "failed", "busy"


class Ledger:
    def __init__(self, directory):
        self.directory = directory
        self.running = multiprocessing.RawValue("b")
        self._cells = multiprocessing.RawArray("q", len(SHAPES) * THREADS * len(COLUMNS))

    @property
    def table(self):
        """By worker and thread, so that each cell has one writer."""
        return np.frombuffer(self._cells, [(name, np.int64) for name in COLUMNS]).reshape(-1, THREADS)

    def total(self, *columns):
        return sum(int(self.table[column].sum()) for column in columns)

    def inbox(self, worker):
        return str(self.directory / f"worker-{worker}")

    def note_failure(self, error):
        with (self.directory / "failures").open("a") as failures:
            print(type(error).__name__, re.sub(r"\S*\d\S*", "_", str(error)), sep=": ", file=failures)

    def failures(self):
        path = self.directory / "failures"
        return Counter(path.read_text().splitlines() if path.exists() else [])
