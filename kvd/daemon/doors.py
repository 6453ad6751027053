"""The actors behind the four ZMQ sockets. Each socket's queue is its actor's bounded mailbox."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import zmq.asyncio

from kvd.daemon.requests import Requests
from kvd.daemon.sessions import Sessions
from kvd.protocol.codec import Decoder, encode, id_of
from kvd.protocol.errors import Failure, InvalidRequestError
from kvd.protocol.messages import AreYouReady, GetStatus, Heartbeat, Request, Result

Question = AreYouReady | Heartbeat | GetStatus

_decode_request = Decoder[Request](Request)
_decode_question = Decoder[Question](Question)


async def _mail(router: zmq.asyncio.Socket) -> AsyncIterator[tuple[bytes, bytes]]:
    while True:
        sender, *_, data = await router.recv_multipart()
        yield sender, data
        await asyncio.sleep(0)  # a receive that need not wait gives other actors no turn


async def take_requests(router: zmq.asyncio.Socket, sessions: Sessions, requests: Requests) -> None:
    async for token, data in _mail(router):
        if not (session := sessions.by_token.get(token)):
            continue
        try:
            request = _decode_request(data)
        except InvalidRequestError as error:
            if (id := id_of(data)) is not None:
                session.report(Result(id, Failure.of(error)))
        else:
            requests.handle(session, request)


async def take_subscriptions(router: zmq.asyncio.Socket, sessions: Sessions) -> None:
    async for token, _ in _mail(router):
        if session := sessions.by_token.get(token):
            session.flush()


async def answer_questions(router: zmq.asyncio.Socket, answer: Callable[[Question], object]) -> None:
    async for sender, data in _mail(router):
        with suppress(InvalidRequestError):
            await router.send_multipart((sender, encode(answer(_decode_question(data)))))
