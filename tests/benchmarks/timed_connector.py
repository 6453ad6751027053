"""`KvdConnector` with a stopwatch on every hook. The sums are in a file beside the daemon's sockets."""

import inspect
import time
from pathlib import Path

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole

from kvd.connector import KvdConnector
from kvd.connector.options import read_options
from kvd.protocol.paths import Sockets

TIMED = {"kv_connector": "TimedConnector", "kv_connector_module_path": __name__}
HOOKS = [name for name, member in vars(KvdConnector).items() if inspect.isfunction(member) and name[0] != "_"]


class Stopwatches:
    """Made before the engine."""

    def __init__(self, daemon):
        shape = len(KVConnectorRole), len(HOOKS)
        self._sums = np.memmap(_file(daemon.runtime_dir), float, "w+", shape=shape)

    def take(self):
        """For the scheduler and then the worker, each hook's seconds since the last call."""
        taken = np.array(self._sums)
        self._sums[:] = 0
        return taken


class TimedConnector(KvdConnector):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        sums = np.memmap(_file(read_options(vllm_config).runtime_dir), float, "r+").reshape(-1, len(HOOKS))
        for number, name in enumerate(HOOKS):
            setattr(self, name, _timed(getattr(self, name), sums[role.value].data, number))


def _file(runtime_dir):
    return Path(Sockets(runtime_dir).directory, "stopwatches")


def _timed(hook, sums, number):
    def timed(*arguments, **options):
        start = time.perf_counter()
        result = hook(*arguments, **options)
        sums[number] += time.perf_counter() - start
        return result

    return timed
