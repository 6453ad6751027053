"""Messages as bytes: msgpack, checked against a type. Nothing is ever unpickled."""

from typing import Any, Generic, TypeVar, get_args

import msgspec

from kvd.protocol.errors import InvalidRequestError

T = TypeVar("T")

encode = msgspec.msgpack.encode


class Decoder(Generic[T]):
    def __init__(self, message_type: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(message_type)

    def __call__(self, data: bytes) -> T:
        try:
            return self._decoder.decode(data)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidRequestError(f"malformed message: {error}") from None


class Numbered(msgspec.Struct, frozen=True, tag=True):
    """The base of messages whose answer names them."""

    id: int


class _OnlyId(msgspec.Struct):
    id: int


class _OnlyTag(msgspec.Struct):
    type: object = None


_decode_id = Decoder[_OnlyId](_OnlyId)
_decode_tag = Decoder[_OnlyTag](_OnlyTag)


def is_tagged_as(kinds: Any, data: bytes) -> bool:
    """Whether a message that did not decode was meant to be of this union."""
    try:
        return _decode_tag(data).type in [kind.__name__ for kind in get_args(kinds)]
    except InvalidRequestError:
        return False


def id_of(data: bytes) -> int | None:
    """The id of a message that did not decode, so that its sender can be told why."""
    try:
        return _decode_id(data).id
    except InvalidRequestError:
        return None
