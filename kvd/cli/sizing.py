"""`kvd replay`: what a larger store would buy, from a trace of real requests."""

from pathlib import Path
from typing import Annotated

import click
import msgspec
from rich.console import Console

from kvd.cli.show import table
from kvd.protocol.errors import InvalidRequestError
from kvd.protocol.sizes import format_size, parse_size
from kvd.store.replay import hits_of_kvd, hits_of_lru


class _Line(msgspec.Struct):
    input_length: Annotated[int, msgspec.Meta(ge=0)]
    hash_ids: list[int]


def read_trace(path: Path, block_tokens: int) -> list[list[bytes]]:
    """The keys of each request's full blocks."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise InvalidRequestError(f"cannot read {path} as UTF-8 text: {error}") from None
    requests = []
    for number, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            line = msgspec.json.decode(text, type=_Line)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidRequestError(
                f"{path}, line {number}: {error}; each line is a JSON object with input_length and hash_ids"
            ) from None
        full = line.input_length // block_tokens
        if not full <= len(line.hash_ids) <= full + 1:
            raise InvalidRequestError(
                f"{path}, line {number}: {len(line.hash_ids)} hash_ids do not fit {line.input_length} tokens "
                f"in blocks of {block_tokens}; give the trace's block size with --block-tokens"
            )
        requests.append([b"%d" % id for id in line.hash_ids[:full]])
    if not any(requests):
        raise InvalidRequestError(f"{path} has no request with a full block")
    return requests


def run_replay(trace: Path, sizes: list[str], token_size: str, block_tokens: int, as_json: bool) -> None:
    memories, block_bytes = [parse_size(size) for size in sizes], parse_size(token_size) * block_tokens
    if not block_bytes:
        raise InvalidRequestError("--token-size must be more than 0")
    requests = read_trace(trace, block_tokens)
    asked, distinct = sum(map(len, requests)), len({key for keys in requests for key in keys})
    rows, shown = [], table("memory", "blocks", "hit rate", "with LRU")
    for memory in memories:
        blocks = memory // block_bytes
        kvd, lru = (hits(requests, min(blocks, distinct)) / asked for hits in (hits_of_kvd, hits_of_lru))
        rows.append({"memory": memory, "blocks": blocks, "hit_rate": kvd, "lru_hit_rate": lru})
        shown.add_row(format_size(memory), f"{blocks:,}", f"{kvd:.1%}", f"{lru:.1%}")
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(rows)))
        return
    Console(highlight=False).print(
        shown,
        f"{len(requests):,} requests in blocks of {format_size(block_bytes)}. Keeping everything would take "
        f"{format_size(distinct * block_bytes)} and give {1 - distinct / asked:.1%}.",
    )
