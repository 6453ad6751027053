"""Times LMCache's server on the large case, through the client of its own benchmark.

That benchmark's command is not used: for each round it spends seconds on making up KV and on MD5.
"""

import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import xxhash

from kvd.cli.cases import CASES
from kvd.cli.scratch import free_port_pair
from tests.support import eventually

LARGE = CASES["large"]
MODES = "lmcache_driven", "engine_driven"
_TOKENS = LARGE.blocks * LARGE.layout.block_size
_START_SECONDS, _RUN_SECONDS, _STOP_SECONDS = 30, 120, 10


def time_lmcache(pool_gib, warm_up, rounds):
    """Median seconds, by transfer mode and operation."""
    port = free_port_pair()
    serve = (
        f"server --host 127.0.0.1 --port {port} --http-port {port + 1} --disable-observability "
        f"--l1-size-gb {pool_gib} --eviction-policy LRU --no-l1-use-lazy --supported-transfer-mode auto "
        f"--shm-name bench-{port}"
    )

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port + 1)) == 0

    with (
        tempfile.NamedTemporaryFile() as results,
        _running(Path(sys.executable).with_name("lmcache"), *serve.split()),
    ):
        eventually(listens, _START_SECONDS)
        with _running(sys.executable, "-m", __spec__.name, port, warm_up, rounds, results.name) as client:
            assert client.wait(_RUN_SECONDS) == 0
        return json.load(results)


@contextmanager
def _running(*command):
    """Its output is shown only after a failure."""
    env = os.environ | {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1"}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(list(map(str, command)), env=env, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        except Exception:
            log.seek(0)
            sys.stderr.writelines(log.readlines()[-20:])
            raise
        finally:
            process.send_signal(signal.SIGINT)  # first, so that it empties /dev/shm
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()


def _time_mode(port, mode, warm_up, rounds):
    from lmcache.cli.commands.bench.server_bench.client import ServerBenchClient
    from lmcache.cli.commands.bench.server_bench.config import BenchConfig

    layers, blocks, heads, tokens = LARGE.layout.shape
    config = BenchConfig(
        rpc_url=f"tcp://127.0.0.1:{port}",
        http_url="",
        mode="cpu",
        transfer_mode=mode,
        tp_size=1,
        use_mla=False,
        num_tokens=_TOKENS,
        kvcache_shape_spec=f"(2,{blocks},{tokens},{heads},{LARGE.layout.head_size}):float16:{layers}",
        num_blocks=blocks,
        block_size=tokens,
        block_allocation="random",
    )
    client = ServerBenchClient(config, print)
    client.start()
    try:
        times = [_time_round(client, f"{mode}-{n}") for n in range(warm_up + rounds)][warm_up:]
    finally:
        client.close()
    return {operation: statistics.median(each[operation] for each in times) / 1e3 for operation in times[0]}


def _time_round(client, name):
    """The cache starts out random, and what a round wipes it loads again."""
    tokens = np.random.default_rng().integers(100_000, size=_TOKENS).tolist()
    layers = [layer.numpy() for layer in client._workers[0].buffers.kv_caches.values()]

    def request(kind):
        made = client.create_request(0, f"{name}-{kind}", kind, token_ids=tokens)
        return made, made.block_allocation.as_block_ids()[0]

    def digest(blocks):
        return [
            xxhash.xxh3_64_intdigest(half[block]) for layer in layers for half in layer for block in blocks
        ]

    time.sleep(1)  # it evicts once a second, and fails a save that it has no room for
    cold, source = request("cold")
    expected = digest(source)
    client.lookup(cold)
    saved = client.store(cold, 0, _TOKENS)
    client.release_request(cold)
    warm, target = request("warm")
    for layer in layers:
        layer[:, target] = 0
    found = client.lookup(warm)
    loaded = client.retrieve(warm, 0, _TOKENS)
    client.release_request(warm)
    assert saved.succeeded and found.is_full_hit and loaded.succeeded
    assert digest(target) == expected
    return {"save": saved.latency_ms, "load": loaded.latency_ms, "lookup": found.latency_ms}


if __name__ == "__main__":
    port, warm_up, rounds = map(int, sys.argv[1:4])
    Path(sys.argv[4]).write_text(
        json.dumps({mode: _time_mode(port, mode, warm_up, rounds) for mode in MODES})
    )
