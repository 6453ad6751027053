"""`kvd demo`: one process reads a prompt, and another answers it from the first one's KV cache."""

import importlib.util
import time
import warnings
from dataclasses import dataclass

import torch
from rich.console import Console

from kvd.cli.scratch import ScratchDaemon, Worker
from kvd.client.sync import Client
from kvd.protocol.errors import ConfigError
from kvd.protocol.layout import Layout
from kvd.protocol.sizes import format_size
from kvd.protocol.ticket import TicketDict

_BLOCK_SIZE = 16
_LOG = " ".join(f"On day {day} the ship sailed {40 + day * 7 % 23} miles north." for day in range(1, 81))
_QUESTION = f"Here is a ship's log. {_LOG} The captain's name is Ada Wren.\n\nWhat is the captain's name?"


@dataclass
class Answer:
    tokens: list[int]
    text: str
    first_token_seconds: float


class Engine:
    """A model whose KV cache is in kvd. Each of the two worker processes has one."""

    def __init__(self, model: str, runtime_dir: str) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        warnings.filterwarnings("ignore", "`past_key_values`")  # older versions know no other name
        torch.set_grad_enabled(False)
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(model)
            self._model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
            chat = [{"role": "user", "content": _QUESTION}]
            prompt = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot load {model} as a chat model: {error}") from None
        self._prompt = torch.tensor([prompt["input_ids"]])
        self._handed_tokens = self._prompt.shape[1] - 1  # the decoder computes the last, to get its logits
        self._blocks = list(range(-(-self._handed_tokens // _BLOCK_SIZE)))
        self._new_past = transformers.DynamicCache
        layers = self._model(self._prompt[:, :8]).past_key_values.layers  # this also warms the model up
        _, heads, _, head_size = layers[0].keys.shape
        layout = Layout(len(layers), len(self._blocks), heads, _BLOCK_SIZE, head_size, "float32")
        self._cache = Client(runtime_dir).allocate(layout, model=model)

    def measures(self) -> tuple[int, int]:
        return self._prompt.shape[1], self._cache.layout.nbytes

    def prefill(self) -> TicketDict:
        past = self._model(self._prompt[:, :-1], logits_to_keep=1).past_key_values
        for pages, layer in zip(self._cache.layers, past.layers, strict=True):
            rows = torch.cat((layer.keys[0], layer.values[0]), dim=-1)  # [heads, tokens, K and V]
            rows = torch.nn.functional.pad(rows, (0, 0, 0, -self._handed_tokens % _BLOCK_SIZE))
            pages[:] = torch.unflatten(rows, 1, (-1, _BLOCK_SIZE)).transpose(0, 1)
        return self._cache.offer(self._blocks)

    def decode(self, ticket: TicketDict, most: int) -> Answer:
        start = time.perf_counter()
        self._cache.pull(ticket, self._blocks).result()
        past = self._new_past()
        for index, pages in enumerate(self._cache.layers):
            rows = pages.transpose(0, 1).flatten(1, 2)[None, :, : self._handed_tokens]
            keys, values = rows.chunk(2, dim=-1)
            past.update(keys, values, index)
        return self._generate(self._prompt[:, -1:], past, most, start)

    def answer_alone(self, most: int) -> Answer:
        return self._generate(self._prompt, self._new_past(), most, time.perf_counter())

    def _generate(self, inputs: torch.Tensor, past: object, most: int, start: float) -> Answer:
        tokens: list[int] = []
        times = []
        while len(tokens) < most and self._tokenizer.eos_token_id not in tokens:
            inputs = self._model(inputs, past_key_values=past, logits_to_keep=1).logits.argmax(-1)
            tokens.append(int(inputs))
            times.append(time.perf_counter() - start)
        return Answer(tokens, self._tokenizer.decode(tokens, skip_special_tokens=True), times[0])


def run_demo(model: str, most_tokens: int) -> None:
    if not importlib.util.find_spec("transformers"):
        raise ConfigError("the demo needs transformers: install kvd with its extra, `pip install '.[demo]'`")
    console = Console(markup=False, highlight=False, soft_wrap=True)
    console.print("[1/5] Starting a daemon")
    with (
        ScratchDaemon() as daemon,
        Worker(Engine, model, daemon.runtime_dir) as prefiller,
        Worker(Engine, model, daemon.runtime_dir) as decoder,
    ):
        console.print(f"[2/5] Loading {model} in two worker processes (the first run downloads it)")
        tokens, nbytes = prefiller.call("measures")
        decoder.call("measures")
        console.print(f"[3/5] Worker 1 prefills a prompt of {tokens:,} tokens, and offers its KV")
        ticket = prefiller.call("prefill")
        console.print(f"[4/5] Worker 2 pulls those {format_size(nbytes)} through kvd, and decodes")
        handed: Answer = decoder.call("decode", ticket, most_tokens)
        console.print("[5/5] For comparison, worker 2 does it all alone")
        alone: Answer = decoder.call("answer_alone", most_tokens)
    with_kvd, without = handed.first_token_seconds, alone.first_token_seconds
    console.print(f"\nQuestion: {_QUESTION.splitlines()[-1]}\nAnswer:   {handed.text}\n", style="bold")
    console.print(f"Worker 2's first token: {with_kvd * 1e3:,.0f} ms with kvd, {without * 1e3:,.0f} ms alone")
    console.print(f"Time saved: {(without - with_kvd) * 1e3:,.0f} ms ({without / with_kvd:.0f}x sooner)")
    same = handed.tokens == alone.tokens
    console.print(f"Same tokens as one process alone: {'yes' if same else 'NO'}")
    if not same:
        raise SystemExit(1)
