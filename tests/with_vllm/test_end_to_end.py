"""Real engines behind the real router. The tests share the engines, and the last one kills the prefiller."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import xxhash

from kvd.cli.scratch import ScratchDaemon, loopback_peer
from tests.support import eventually, holds_nothing
from tests.with_vllm.servers import BLOCK_SIZE, Engine, Router, random_prompt, same_answer

pytestmark = pytest.mark.timeout(1200)
LAYERS, PAGE_BYTES = 30, 3 * BLOCK_SIZE * 128 * 4  # SmolLM2-135M in float32
STAY = {"park_after": 3600}  # so that the control can corrupt an offered block


@pytest.fixture(scope="module")
def cluster(key_file):
    with ExitStack() as stack:
        here, there = (
            stack.enter_context(ScratchDaemon(handoff=STAY, peer=loopback_peer(key_file))) for _ in "ab"
        )
        engines = {
            "alone": Engine(),
            "prefill": Engine(here, "kv_producer"),
            "near": Engine(here, "kv_consumer", "fail"),
            "far": Engine(there, "kv_both", "recompute"),
        }
        for engine in engines.values():
            stack.enter_context(engine)
        for engine in engines.values():
            engine.wait_until_up()
        routers = {
            name: stack.enter_context(Router.before(engines["prefill"], engines[name])).wait_until_up()
            for name in ("near", "far")
        }
        yield SimpleNamespace(**engines, routers=routers, daemons=(here, there))


@pytest.fixture(autouse=True)
def no_block_stays_held(cluster):
    yield
    for daemon in cluster.daemons:
        eventually(lambda daemon=daemon: holds_nothing(daemon), seconds=45)
    for engine in (cluster.prefill, cluster.near, cluster.far):
        if engine.process.returncode is None:
            eventually(engine.holds_no_block)


@pytest.fixture(params=["near", "far"], ids=["one daemon", "two daemons"])
def route(request, cluster):
    return SimpleNamespace(decode=getattr(cluster, request.param), router=cluster.routers[request.param])


def pulled(cluster):
    return sum(daemon.status().operations["pull"].completed for daemon in cluster.daemons)


def block_digests(engine):
    pages = engine.pages(LAYERS, PAGE_BYTES)
    return [xxhash.xxh3_128_digest(pages[:, block].tobytes()) for block in range(pages.shape[1])]


@pytest.mark.parametrize("length", [7, 4 * BLOCK_SIZE, 2100], ids=["under a block", "whole blocks", "long"])
def test_a_hand_off_gives_the_answer_of_one_engine(cluster, route, length):
    prompt, decode = random_prompt(length), route.decode
    before, pulls = set(block_digests(cluster.prefill)), pulled(cluster)
    computed, loaded = decode.prompt_tokens("local_compute"), decode.prompt_tokens("external_kv_transfer")

    assert same_answer(route.router.complete(prompt), cluster.alone.complete(prompt))

    assert pulled(cluster) == pulls + 1
    # A decode engine always runs the last token, for its logits.
    assert decode.prompt_tokens("local_compute") - computed <= 1
    assert decode.prompt_tokens("external_kv_transfer") - loaded >= length - 1
    written = set(block_digests(cluster.prefill)) - before
    assert len(written) == -(-length // BLOCK_SIZE)
    assert len(written - set(block_digests(decode))) <= 1  # byte for byte, but for that last token's block


def test_a_repeated_prompt_moves_only_what_the_decoder_lacks(cluster, route):
    prompt = random_prompt(10 * BLOCK_SIZE + 5)
    expected = cluster.alone.complete(prompt)
    assert same_answer(route.router.complete(prompt), expected)
    moved = sum(daemon.status().operations["pull"].bytes for daemon in cluster.daemons)
    computed = route.decode.prompt_tokens("local_compute")

    assert same_answer(route.router.complete(prompt), expected)

    assert route.decode.prompt_tokens("local_compute") - computed <= 1
    assert sum(d.status().operations["pull"].bytes for d in cluster.daemons) - moved == LAYERS * PAGE_BYTES


def test_sixteen_at_once_with_some_cancelled(cluster, route):
    prompts = [random_prompt(40 + 13 * n) for n in range(16)]
    computed = route.decode.prompt_tokens("local_compute")

    def ask(n):
        if n % 4 == 1:  # while it decodes
            with route.router.post(prompts[n], stream=True, max_tokens=2000, ignore_eos=True) as response:
                assert next(response.iter_lines())
        elif n % 8 == 2:  # wherever it has got to
            route.router.post_and_hang_up(prompts[n], after=0.05 * n)
        else:
            return route.router.complete(prompts[n])
        return None

    with ThreadPoolExecutor(16) as pool:
        answers = {n: answer for n, answer in enumerate(pool.map(ask, range(16))) if answer}
        expected = pool.map(cluster.alone.complete, [prompts[n] for n in answers])
    assert len(answers) == 10
    assert all(map(same_answer, answers.values(), expected))
    assert route.decode.prompt_tokens("local_compute") - computed <= 16


def test_control_one_corrupted_block_changes_the_answer(cluster, route):
    prompt = random_prompt(4 * BLOCK_SIZE + 9)
    before = block_digests(cluster.prefill)
    params = cluster.prefill.prefill(prompt)
    written = [n for n, digest in enumerate(block_digests(cluster.prefill)) if digest != before[n]]
    cluster.prefill.pages(LAYERS, PAGE_BYTES)[:, written[1]] = 0
    assert not same_answer(
        route.decode.complete(prompt, kv_transfer_params=params), cluster.alone.complete(prompt)
    )


def test_several_samples_share_one_ticket(cluster):
    prompt = random_prompt(3 * BLOCK_SIZE + 1)
    params = cluster.prefill.prefill(prompt)
    assert len(cluster.near.complete(prompt, kv_transfer_params=params, n=3, temperature=1)["choices"]) == 3


def test_a_request_refused_before_admission_frees_the_prefiller(cluster):
    prompt = random_prompt(50)
    params = cluster.prefill.prefill(prompt)
    assert cluster.near.post(prompt, kv_transfer_params=params, max_tokens=10**6).status_code == 400
    eventually(lambda: holds_nothing(cluster.daemons[0]), seconds=15)  # half a lease


def test_a_ticket_for_another_prompt_follows_the_failure_policy(cluster):
    prompt, other = random_prompt(70), random_prompt(70)
    assert cluster.near.post(other, kv_transfer_params=cluster.prefill.prefill(prompt)).status_code == 500
    recomputed = cluster.far.complete(other, kv_transfer_params=cluster.prefill.prefill(prompt))
    assert same_answer(recomputed, cluster.alone.complete(other))
    assert cluster.near.is_healthy()
    assert "the ticket is for another prompt" in cluster.near.log.read_text()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_engines_serve_without_their_daemon_and_take_it_back(cluster, how):
    daemon, prompt = cluster.daemons[0], random_prompt(100)
    daemon.process.send_signal(how)
    try:
        assert same_answer(cluster.routers["far"].complete(prompt), cluster.alone.complete(prompt))
    finally:
        daemon.stop(signal.SIGKILL)
        daemon.start()
    eventually(lambda: len(daemon.status().caches) == 2 and daemon.status().clients == 4)
    for router in cluster.routers.values():
        prompt = random_prompt(100)
        assert same_answer(router.complete(prompt), cluster.alone.complete(prompt))
    assert daemon.status().operations["offer"].completed == 2


def test_the_kv_outlives_a_killed_prefill_engine(cluster):
    prompts = {decode: random_prompt(300) for decode in (cluster.near, cluster.far)}
    params = {decode: cluster.prefill.prefill(prompt) for decode, prompt in prompts.items()}
    pulls = pulled(cluster)
    cluster.prefill.kill()
    eventually(lambda: len(cluster.daemons[0].status().caches) == 1)  # its offers have moved to RAM

    for decode, prompt in prompts.items():
        computed = decode.prompt_tokens("local_compute")
        answer = decode.complete(prompt, kv_transfer_params=params[decode])
        assert same_answer(answer, cluster.alone.complete(prompt))
        assert decode.prompt_tokens("local_compute") - computed <= 1
    assert pulled(cluster) == pulls + 2
