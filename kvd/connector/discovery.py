"""Keeps an engine registered with vllm-router, as vLLM's MoRIIO connector does."""

import threading
from contextlib import suppress

import msgspec
import zmq
from vllm.config import VllmConfig

from kvd.client.sync import Client
from kvd.connector.options import Options
from kvd.connector.params import moriio_address
from kvd.protocol.address import Address
from kvd.protocol.errors import DaemonDeadError

_PING_SECONDS = 1.5  # the router forgets an engine after 5, and the scheduler's thread may hold the GIL


class Registration:
    def __init__(self, config: VllmConfig, options: Options, client: Client) -> None:
        parallel = config.parallel_config
        self._client = client
        self._host = options.host
        self._router = Address(options.proxy_ip, options.proxy_ping_port)
        self._engine = {
            "type": "P" if config.kv_transfer_config.is_kv_producer else "D",
            "http_address": str(Address(options.host, options.http_port)),
            "dp_size": 1 if parallel.local_engines_only else parallel.data_parallel_size,
            "tp_size": parallel.tensor_parallel_size,
            "transfer_mode": "READ" if options.read_mode else "WRITE",
        }
        self._closed = threading.Event()
        # Of the data-parallel engines behind one API server, one speaks for all.
        if options.proxy_ip and (parallel.data_parallel_index == 0 or parallel.local_engines_only):
            threading.Thread(target=self._ping, name="kvd-discovery", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _ping(self) -> None:
        with zmq.Context() as context, context.socket(zmq.DEALER) as router:
            router.linger, router.immediate, router.ipv6 = 0, True, self._router.is_ipv6
            router.connect(f"tcp://{self._router}")
            while not self._closed.is_set():
                if router.poll(int(_PING_SECONDS * 1000), zmq.POLLOUT):
                    with suppress(zmq.Again):
                        router.send(msgspec.msgpack.encode(self._engine | self._daemon()), zmq.NOBLOCK)
                    self._closed.wait(_PING_SECONDS)

    def _daemon(self) -> dict[str, str]:
        """Asked anew each time, since the daemon may come later, or come back elsewhere."""
        peer = None
        with suppress(DaemonDeadError):
            peer = self._client.meeting("any")["peer"]
        return {"zmq_address": moriio_address(peer, self._host)}
