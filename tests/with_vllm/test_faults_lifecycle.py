"""Other images, other page formats and a stalled peer, against vLLM's real scheduler."""

from vllm import SamplingParams
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request

from kvd.connector.keys import block_keys, prompt_digest
from tests.with_vllm import simulated
from tests.with_vllm.simulated import ANSWERED, prompt_of
from tests.with_vllm.stand_in import BLOCK
from tests.with_vllm.test_store_lifecycle import computed


def test_the_same_tokens_with_another_image_share_only_the_blocks_before_it():
    prompt = prompt_of(3 * BLOCK)

    def names(image):
        place = PlaceholderRange(offset=BLOCK + 1, length=4)
        feature = MultiModalFeatureSpec(data=None, modality="image", identifier=image, mm_position=place)
        request = Request("id", prompt, SamplingParams(max_tokens=1), None, mm_features=[feature])
        return *block_keys(request, BLOCK, b"seed", [], 3), prompt_digest(request, len(prompt))

    assert names("cat") == names("cat")
    assert [cat == dog for cat, dog in zip(names("cat"), names("dog"), strict=True)] == [True] + [False] * 3


def test_another_page_format_misses(engine, monkeypatch):
    prompt, usual = prompt_of(50), simulated.vllm_config

    def with_other_pages(*arguments, **options):
        config = usual(*arguments, **options)
        for layer in config.compilation_config.static_forward_context.values():
            layer.isa = "other"
        return config

    assert [computed(engine(store=True), prompt) for _ in range(2)] == [50, 2]
    monkeypatch.setattr(simulated, "vllm_config", with_other_pages)
    assert [computed(engine(store=True), prompt) for _ in range(2)] == [50, 2]


def test_an_engine_decodes_while_a_peer_stalls_one_of_its_requests(relayed, engine):
    nodes, prompt = relayed(), prompt_of(200)
    prefill, decode = engine(daemon=nodes.sender), engine(policy="fail", daemon=nodes.receiver)
    nodes.relay.stop_after(2000)
    stalled = decode.add(prompt, prefill.prefill(prompt), max_tokens=1)
    decode.step_until(lambda: nodes.relay.stopped)
    assert decode.run(decode.add(prompt_of(20), max_tokens=50)).num_output_tokens == 50
    assert decode.computed[stalled.request_id] == 0
    nodes.relay.resume()
    assert decode.outcome(stalled) == (ANSWERED, 1)
