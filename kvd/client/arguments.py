"""Callers' arguments, checked and in the form in which they travel."""

import hashlib
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict, cast

from kvd.memory.arena import Arena
from kvd.protocol import limits
from kvd.protocol.errors import CapacityError, InvalidRequestError
from kvd.protocol.layout import Layout, require_int
from kvd.protocol.spec import CacheSpec


class CacheOptions(TypedDict):
    """The keyword arguments of `allocate`."""

    model: str  # caches exchange blocks only if this and `fingerprint` are equal
    fingerprint: NotRequired[Mapping[str, str]]
    label: NotRequired[str]  # names the model in `kvd status` and `kvd reset`
    device: NotRequired[str]  # "cpu" or "cuda:N"
    tag: NotRequired[str]  # by which `wake` chooses it; by default "kv_cache"
    arena: NotRequired[Arena]  # from `make_arena`, for a caller that needs memory before it knows the layout
    rank: NotRequired[int]  # in tensor parallelism
    ranks: NotRequired[int]
    total_heads: NotRequired[int]  # of the model, where ranks replicate heads
    first_layer: NotRequired[int]  # in pipeline parallelism
    total_layers: NotRequired[int]
    whole_pages: NotRequired[bool]  # a page is not laid out token by token, so block sizes must match
    tokens_per_key: NotRequired[int]  # in the store; by default a block's


class Labels(TypedDict, total=False):
    """What names a transfer in logs, traces and `kvd explain`."""

    request_id: str
    traceparent: str


class SaveOptions(Labels, total=False):
    salt: str | None  # the request's cache salt, which names its tenant. Only a digest of it is sent.
    adapter: tuple[str, bytes] | None  # its name, and a digest of its contents
    images_from: int | None  # the first key that may depend on an image, by default 0. None: no key does


class PullOptions(Labels, total=False):
    start: int  # how many of its own blocks the receiver has already
    prompt: bytes
    priority: int  # lower ones go first
    timeout: float  # seconds for which a push may make no progress; by default a lease


def checked_spec(layout: Layout, options: CacheOptions) -> CacheSpec:
    require_known(options, CacheOptions.__annotations__)
    model, label, fields = (
        options.get("model"),
        options.get("label", ""),
        dict(options.get("fingerprint") or {}),
    )
    if not all(isinstance(text, str) for text in (model, label, *fields, *fields.values())):
        raise InvalidRequestError("model must be a string, and fingerprint a mapping of strings")
    if not isinstance(options.get("tag", ""), str):
        raise InvalidRequestError("tag must be a string")
    ranks = options.get("ranks", 1)
    return CacheSpec(
        layout,
        options["model"],
        fields,
        rank=options.get("rank", 0),
        ranks=ranks,
        total_heads=options.get("total_heads") or layout.heads * ranks,
        label=label,
        first_layer=options.get("first_layer", 0),
        total_layers=options.get("total_layers"),
        whole_pages=bool(options.get("whole_pages")),
        tokens_per_key=options.get("tokens_per_key"),
    )


def checked_labels(options: Labels, others: Container[str] = ()) -> Labels:
    """A long id loses its beginning, where routers put addresses."""
    labels: Any = {}
    for name, text in options.items():
        if name in Labels.__annotations__:
            if not isinstance(text, str):
                raise InvalidRequestError(f"{name} must be a string")
            labels[name] = text[-limits.LABEL_CHARACTERS :].encode(errors="replace").decode()
        else:
            require_known([name], others)
    return cast(Labels, labels)


def checked_tenant(salt: str | None) -> bytes | None:
    if not isinstance(salt, str | None):
        raise InvalidRequestError("salt must be a string")
    return hashlib.sha256(salt.encode(errors="surrogatepass")).digest() if salt else None


def checked_adapter(adapter: object) -> tuple[str, bytes]:
    match adapter:
        case (str(name), bytes(digest)) if (
            0 < len(name) <= limits.LABEL_CHARACTERS and 0 < len(digest) <= limits.PROMPT_DIGEST_BYTES
        ):
            return name, digest
    raise InvalidRequestError(
        f"an adapter needs a name of 1 to {limits.LABEL_CHARACTERS} characters, "
        f"and a digest of 1 to {limits.PROMPT_DIGEST_BYTES} bytes"
    )


def checked_digest(prompt: bytes) -> bytes:
    if not isinstance(prompt, bytes) or len(prompt) > limits.PROMPT_DIGEST_BYTES:
        raise InvalidRequestError(f"prompt must be a digest of at most {limits.PROMPT_DIGEST_BYTES} bytes")
    return prompt


def checked_count(name: str, count: int | None) -> int | None:
    if count is not None:
        require_int(name, count, least=0, most=limits.BLOCKS_PER_REQUEST)
    return count


def checked_priority(priority: int) -> int:
    require_int("priority", priority, least=-(2**63))
    return priority


def checked_timeout(seconds: float | None) -> float | None:
    if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
        raise InvalidRequestError(f"timeout is {seconds!r}; it must be a number of seconds above 0")
    return seconds


def checked_keys(keys: Sequence[bytes]) -> list[bytes]:
    keys = list(keys)
    if len(keys) > limits.KEYS_PER_REQUEST:
        raise CapacityError(f"{len(keys):,} keys in one request; the limit is {limits.KEYS_PER_REQUEST:,}")
    if not all(issubclass(kind, bytes) for kind in set(map(type, keys))) or not all(keys):
        raise InvalidRequestError("keys must be a sequence of bytes values, none of them empty")
    if max(map(len, keys), default=0) <= limits.KEY_BYTES:
        return keys
    return [key if len(key) <= limits.KEY_BYTES else hashlib.sha256(key).digest() for key in keys]


def require_known(names: Iterable[str], known: Container[str]) -> None:
    for name in names:
        if name not in known:
            raise TypeError(f"unexpected keyword argument {name!r}")
