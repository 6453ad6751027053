"""Real engines on two daemons, behind the real router in its MoRIIO modes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from kvd.cli.scratch import ScratchDaemon, free_port_pair, loopback_peer
from tests.prometheus import Prometheus
from tests.support import eventually, holds_nothing
from tests.with_vllm.servers import Router, random_prompt, same_answer
from tests.with_vllm.tiny_models import tiny_engine, write_model

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module", params=["WRITE", "READ"])
def cluster(request, tmp_path_factory, key_file):
    model, port = write_model("llama", tmp_path_factory.mktemp("model")), free_port_pair()
    extra = {"proxy_ip": "127.0.0.1", "proxy_ping_port": str(port), "read_mode": request.param == "READ"}
    with ExitStack() as stack:
        http = [f"127.0.0.1:{free_port_pair()}" for _ in range(2)]
        daemons = [
            stack.enter_context(ScratchDaemon(peer=loopback_peer(key_file), http={"listen": at}))
            for at in http
        ]
        router = stack.enter_context(Router.discovering(port))
        prefill, decode = (
            stack.enter_context(
                tiny_engine(
                    daemon, model, role, "fail", extra=extra, arguments="--max-num-batched-tokens 256"
                )
            )
            for daemon, role in zip(daemons, ("kv_producer", "kv_consumer"), strict=True)
        )
        for server in (prefill, decode, router):
            server.wait_until_up()
        operation = "pull" if extra["read_mode"] else "expect"
        yield SimpleNamespace(
            router=router,
            prefill=prefill,
            decode=decode,
            daemons=daemons,
            http=http,
            operation=operation,
            received=lambda: daemons[1].status().operations[operation].completed,
        )


@pytest.fixture(autouse=True)
def no_block_stays_held(cluster):
    yield
    eventually(lambda: all(map(holds_nothing, cluster.daemons)), seconds=45)
    eventually(lambda: cluster.prefill.holds_no_block() and cluster.decode.holds_no_block())


def alone(cluster, prompt):
    return cluster.prefill.complete(prompt, cache_salt="computed afresh")


@pytest.mark.parametrize("length", [7, 128, 1500], ids=["under a block", "whole blocks", "six chunks"])
def test_it_gives_the_answer_of_one_engine_without_recomputing(cluster, length):
    prompt, received = random_prompt(length), cluster.received()
    computed = cluster.decode.prompt_tokens("local_compute")
    assert same_answer(cluster.router.complete(prompt), alone(cluster, prompt))
    assert cluster.received() == received + 1
    assert cluster.decode.prompt_tokens("local_compute") - computed <= 1


def test_sixteen_at_once_with_some_cancelled(cluster):
    prompts = [random_prompt(40 + 57 * n) for n in range(16)]
    computed = cluster.decode.prompt_tokens("local_compute")

    def ask(n):
        if n % 4 == 1:
            return cluster.router.post_and_hang_up(prompts[n], after=0.02 * n)
        return cluster.router.complete(prompts[n])

    with ThreadPoolExecutor(16) as pool:
        answers = {n: answer for n, answer in enumerate(pool.map(ask, range(16))) if answer}
    assert len(answers) == 12
    assert all(same_answer(answer, alone(cluster, prompts[n])) for n, answer in answers.items())
    assert cluster.decode.prompt_tokens("local_compute") - computed <= 16


def test_prometheus_finds_the_same_counts_on_the_engines_and_their_daemons(cluster):
    cluster.router.complete(random_prompt(300))
    eventually(lambda: all(map(holds_nothing, cluster.daemons)) and cluster.prefill.holds_no_block())
    engines = {"prefill": cluster.prefill, "decode": cluster.decode}
    targets = {name: engine.url.removeprefix("http://") for name, engine in engines.items()}
    with Prometheus(
        targets | {f"{name} daemon": at for name, at in zip(engines, cluster.http, strict=True)}
    ) as prometheus:

        def counts(prefix, job):
            names = ("submitted", "completed", "failed", "bytes")
            return [
                prometheus.by("operation", f'{prefix}kvd_transfer_{name}_total{{job="{job}"}}')
                for name in names
            ]

        for name in engines:
            eventually(lambda name=name: counts("vllm:", name) == counts("", f"{name} daemon"))
        assert counts("vllm:", "decode")[1][cluster.operation] == cluster.received() > 0
    eventually(lambda: f"kvd {cluster.operation} completed=" in cluster.decode.log.read_text())
