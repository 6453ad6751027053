"""Messages as bytes: msgpack, checked against a type. Nothing is ever unpickled."""

from typing import Any, Generic, TypeVar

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


_decode_id = Decoder[_OnlyId](_OnlyId)


def id_of(data: bytes) -> int | None:
    """The id of a message that did not decode, so that its sender can be told why."""
    try:
        return _decode_id(data).id
    except InvalidRequestError:
        return None
