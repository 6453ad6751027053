"""Real vLLM engines and the real router, on loopback."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from kvd.cli.scratch import free_port_pair
from tests.support import arena_files, eventually

BLOCK_SIZE = 32
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 2e-3  # on log-probabilities, in float32


class Server:
    killed = False

    def __init__(self, module, *arguments, port=None, **env):
        port = port or free_port_pair()
        self.url = f"http://127.0.0.1:{port}"
        self.directory = tempfile.TemporaryDirectory()
        self.log = Path(self.directory.name, "log")
        command = [sys.executable, "-m", module, "--host", "127.0.0.1", "--port", str(port), *arguments]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=os.environ | env, stdout=log, stderr=log, start_new_session=True
            )

    def is_healthy(self):
        assert self.process.poll() is None, self.log.read_text()[-8000:]
        with suppress(requests.ConnectionError):
            return requests.get(f"{self.url}/health", timeout=30).ok

    def wait_until_up(self):
        eventually(self.is_healthy, seconds=900)
        return self

    def post(self, prompt, *, stream=False, timeout=300, id=None, **fields):
        body = {"model": "m", "prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 1}
        body |= fields | {"stream": stream}
        return requests.post(
            f"{self.url}/v1/completions",
            json=body,
            headers={"X-Request-Id": id},
            stream=stream,
            timeout=timeout,
        )

    def post_and_hang_up(self, prompt, after):
        with suppress(requests.Timeout):
            self.post(prompt, timeout=after, max_tokens=2000, ignore_eos=True)

    def complete(self, prompt, **fields):
        response = self.post(prompt, **fields)
        assert response.ok, f"{response.text}\n{self.log.read_text()[-8000:]}"
        return response.json()

    def freeze(self):
        """For timings of another: an engine's processes poll each other for a while, and NIXL's always."""
        os.killpg(self.process.pid, signal.SIGSTOP)

    def thaw(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGCONT)

    def kill(self):
        if not self.killed:
            self.killed = True
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.thaw()
        self.process.terminate()  # so that vLLM removes its files from /dev/shm
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        self.kill()
        self.directory.cleanup()


class Engine(Server):
    def __init__(
        self,
        daemon=None,
        role="kv_both",
        policy="recompute",
        *,
        model=SMOL,
        tp=1,
        pp=1,
        arguments=(),
        extra=(),
        transfer=(),
        **env,
    ):
        defaults = {
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_CPU_OMP_THREADS_BIND": "0|1" if tp * pp > 1 else "nobind",
            "OMP_NUM_THREADS": str(2 // (tp * pp)),
            "KMP_BLOCKTIME": "0",  # engines share the cores, so none may spin
        }
        options = f"--model {model} --served-model-name m --dtype float32 -tp {tp} -pp {pp}".split()
        # On the CPU, a second stage needs the warm-up run that eager mode leaves out.
        options += ["--enforce-eager"] if pp == 1 else ["-cc.mode=2", "-cc.backend=eager"]
        port = free_port_pair()
        options += ["--block-size", str(BLOCK_SIZE), *arguments]
        if daemon:
            env["KVD_RUNTIME_DIR"] = str(daemon.runtime_dir)
            transfer = {
                "kv_connector": "KvdConnector",
                "kv_connector_module_path": "kvd.connector",
                "kv_role": role,
                "kv_load_failure_policy": policy,
                "kv_connector_extra_config": dict(extra) | {"http_port": port},
            } | dict(transfer)
        if transfer:
            options += ["--kv-transfer-config", json.dumps(transfer)]
        super().__init__("vllm.entrypoints.openai.api_server", *options, port=port, **defaults | env)

    def prefill(self, prompt, **fields):
        """The first leg of a hand-off, as a router makes it. Returns the params for the second."""
        reply = self.complete(prompt, max_tokens=1, kv_transfer_params={"do_remote_decode": True}, **fields)
        return reply["kv_transfer_params"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(requests.get(f"{self.url}/metrics", timeout=30).text)
        values = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"vLLM has no metric {name} {labels}"
        return sum(values)

    def prompt_tokens(self, source):
        return self.metric("prompt_tokens_by_source_total", source=source)

    def holds_no_block(self):
        return self.metric("kv_cache_usage_perc") == 0 == self.metric("num_requests_running")

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def pages(self, layers, page_bytes):
        """The engine's live KV cache, as [layer, block, word]."""
        (arena,) = [file for process in self.children() for file in arena_files(process.pid)]
        return np.memmap(arena, np.uint32, "r+").reshape(layers, -1, page_bytes // 4)


class Router(Server):
    def __init__(self, *arguments):
        metrics = ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port_pair())]
        super().__init__("vllm_router.launch_router", "--vllm-pd-disaggregation", *arguments, *metrics)

    @classmethod
    def before(cls, prefill, decode):
        return cls("--prefill", prefill.url, "--decode", decode.url)

    @classmethod
    def discovering(cls, port):
        return cls(
            "--kv-connector",
            "moriio",
            "--vllm-discovery-address",
            f"127.0.0.1:{port}",
            "--policy",
            "round_robin",
        )


def same_answer(one, other):
    one, other = (reply["choices"][0]["logprobs"] for reply in (one, other))
    return one["tokens"] == other["tokens"] and np.allclose(
        one["token_logprobs"], other["token_logprobs"], rtol=0, atol=TOLERANCE
    )


def random_prompt(length):
    return np.random.default_rng().integers(100, 1000, length).tolist()
