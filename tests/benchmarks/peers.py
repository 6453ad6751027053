"""NIXL and Mooncake as sides of kvd's benchmark. The active side reads or writes; the other only serves."""

import os
import time
import uuid

import numpy as np

from kvd.cli.benchmark import Side


class PeerSide(Side):
    def __init__(self, case, core):
        if core is not None:
            os.sched_setaffinity(0, {core})
        self.memory = np.ones(case.layout.nbytes, np.uint8)  # numpy asks for huge pages, as kvd does
        super().__init__(case, self.memory)
        self.layout = case.layout
        self.page_bytes = self.pages[0, 0].nbytes

    def page_numbers(self, blocks):
        layers = np.arange(self.layout.layers)[:, None] * self.layout.blocks
        return (layers + np.array(blocks)).ravel().astype(np.int32)


class NixlSide(PeerSide):
    """Prepared descriptor lists, as vLLM's NixlConnector uses."""

    def __init__(self, case, core, active, tcp, threads, environment=()):
        super().__init__(case, core)
        os.environ |= {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "ERROR"} | (
            {"UCX_TLS": "tcp"} if tcp else {}
        )
        os.environ.update(environment)
        from nixl_cu12._api import nixl_agent, nixl_agent_config

        # The active side polls by itself, and a progress thread beside it would only take its core.
        config = nixl_agent_config(enable_prog_thread=not active, num_threads=threads if active else 0)
        self.agent = nixl_agent(uuid.uuid4().hex, config)
        self.yields = threads > 0  # to its own worker threads
        self.agent.register_memory([(self.memory.ctypes.data, self.memory.nbytes, 0, "")], "DRAM")

    def card(self):
        return self.agent.get_agent_metadata(), self.memory.ctypes.data

    def meet(self, card):
        metadata, address = card
        self.local = self.prepare("NIXL_INIT_AGENT", self.memory.ctypes.data)
        self.remote = self.prepare(self.agent.add_remote_agent(metadata), address)

    def prepare(self, agent, address):
        starts = address + np.arange(0, self.memory.nbytes, self.page_bytes, dtype=np.uint64)
        pages = np.stack([starts, np.full_like(starts, self.page_bytes), np.zeros_like(starts)], axis=1)
        return self.agent.prep_xfer_dlist(agent, pages, "DRAM")

    def timed(self, operation, own_blocks, other_blocks):
        own, other = self.page_numbers(own_blocks), self.page_numbers(other_blocks)
        start = time.perf_counter()
        handle = self.agent.make_prepped_xfer(operation.upper(), self.local, own, self.remote, other)
        state = self.agent.transfer(handle)
        while state == "PROC":
            if self.yields:
                os.sched_yield()
            state = self.agent.check_xfer_state(handle)
        seconds = time.perf_counter() - start
        handle.release()
        assert state == "DONE", state
        return seconds


class MooncakeSide(PeerSide):
    BATCH = 512  # much larger batches are refused

    def __init__(self, case, core, active):
        super().__init__(case, core)
        os.environ |= {
            "MC_TCP_ENABLE_CONNECTION_POOL": "1",
            "MC_FORCE_TCP": "1",
            "MC_TCP_BIND_ADDRESS": "127.0.0.1",
            "MC_LOG_LEVEL": "ERROR",
        }
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        assert self.engine.register_memory(self.memory.ctypes.data, self.memory.nbytes) == 0

    def card(self):
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.memory.ctypes.data

    def meet(self, card):
        self.peer, self.peer_address = card

    def timed(self, operation, own_blocks, other_blocks):
        own, other = (
            (address + self.page_numbers(blocks).astype(np.int64) * self.page_bytes).tolist()
            for address, blocks in ((self.memory.ctypes.data, own_blocks), (self.peer_address, other_blocks))
        )
        transfer = getattr(self.engine, f"batch_transfer_sync_{operation}")
        start = time.perf_counter()
        for first in range(0, len(own), self.BATCH):
            batch = slice(first, first + self.BATCH)
            assert transfer(self.peer, own[batch], other[batch], [self.page_bytes] * len(own[batch])) == 0
        return time.perf_counter() - start
