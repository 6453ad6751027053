"""What the actors behind the four ZMQ sockets do with a message."""

from collections.abc import Callable
from contextlib import suppress

from kvd.daemon.requests import Requests
from kvd.daemon.sessions import Sessions
from kvd.protocol.codec import Decoder, encode, id_of
from kvd.protocol.errors import Failure, InvalidRequestError
from kvd.protocol.mailbox import Mailbox
from kvd.protocol.messages import AreYouReady, GetStatus, Heartbeat, Request, Result

Question = AreYouReady | Heartbeat | GetStatus

_decode_request = Decoder[Request](Request)
_decode_question = Decoder[Question](Question)


def take_request(sessions: Sessions, requests: Requests, token: bytes, data: bytes) -> None:
    if not (session := sessions.by_token.get(token)):
        return
    try:
        request = _decode_request(data)
    except InvalidRequestError as error:
        if (id := id_of(data)) is not None:
            session.report(Result(id, Failure.of(error)))
    else:
        requests.handle(session, request)


def take_subscription(sessions: Sessions, token: bytes, _: bytes) -> None:
    if session := sessions.by_token.get(token):
        session.flush()


def answer_question(
    mailbox: Mailbox, answer: Callable[[Question], object], asker: bytes, data: bytes
) -> None:
    with suppress(InvalidRequestError):
        mailbox.send(encode(answer(_decode_question(data))), to=asker)
