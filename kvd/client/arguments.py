"""Callers' arguments, checked and in the form in which they travel."""

import hashlib
from collections.abc import Sequence

from kvd.protocol import limits
from kvd.protocol.errors import CapacityError, InvalidRequestError
from kvd.protocol.layout import require_int


def checked_digest(prompt: bytes) -> bytes:
    if not isinstance(prompt, bytes) or len(prompt) > limits.PROMPT_DIGEST_BYTES:
        raise InvalidRequestError(f"prompt must be a digest of at most {limits.PROMPT_DIGEST_BYTES} bytes")
    return prompt


def checked_priority(priority: int) -> int:
    require_int("priority", priority, least=-(2**63))
    return priority


def checked_keys(keys: Sequence[bytes]) -> list[bytes]:
    keys = list(keys)
    if len(keys) > limits.KEYS_PER_REQUEST:
        raise CapacityError(f"{len(keys):,} keys in one request; the limit is {limits.KEYS_PER_REQUEST:,}")
    if not all(issubclass(kind, bytes) for kind in set(map(type, keys))) or not all(keys):
        raise InvalidRequestError("keys must be a sequence of bytes values, none of them empty")
    if max(map(len, keys), default=0) <= limits.KEY_BYTES:
        return keys
    return [key if len(key) <= limits.KEY_BYTES else hashlib.sha256(key).digest() for key in keys]
