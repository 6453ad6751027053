"""What the actors behind the four ZMQ sockets do with a message."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from kvd.daemon.journal import Journal
from kvd.daemon.requests import Requests
from kvd.daemon.sessions import Sessions
from kvd.protocol.codec import Decoder, encode, id_of, is_tagged_as
from kvd.protocol.errors import Failure, InvalidRequestError, KvdError
from kvd.protocol.inspection import Explain, StartProfile, StopProfile
from kvd.protocol.mailbox import Mailbox
from kvd.protocol.messages import (
    Abort,
    Amendment,
    AreYouReady,
    GetStatus,
    Heartbeat,
    Request,
    Result,
    Transfer,
)

Question = AreYouReady | Heartbeat | GetStatus | Explain | StartProfile | StopProfile

_decode_request = Decoder[Request](Request)
_decode_question = Decoder[Question](Question)
_MOST_UNANSWERED = 256


class Input:
    def __init__(self, sessions: Sessions, requests: Requests, journal: Journal) -> None:
        self.refusal: KvdError | None = None  # once set, new transfers fail with it
        self._sessions = sessions
        self._requests = requests
        self._journal = journal

    def take(self, token: bytes, data: bytes) -> None:
        if not (session := self._sessions.by_token.get(token)):
            return
        try:
            request = _decode_request(data)
        except InvalidRequestError as error:
            if (id := id_of(data)) is None:
                return
            if is_tagged_as(Amendment, data):  # that request must end once, and only when its blocks are free
                self._requests.handle(session, Abort(id))
            else:
                session.report(Result(id, Failure.of(error)))
            return
        if self.refusal and isinstance(request, Transfer):
            self._journal.began(request)
            self._journal.ended(request, self.refusal, 0)
            session.report(Result(request.id, Failure.of(self.refusal)))
        else:
            self._requests.handle(session, request)


def take_subscription(sessions: Sessions, token: bytes, _: bytes) -> None:
    if session := sessions.by_token.get(token):
        session.send([])


class Questions:
    def __init__(self, mailbox: Mailbox, answer: Callable[[Question], object]) -> None:
        """Where `answer` gives a coroutine, other questions are answered while it runs."""
        self._mailbox = mailbox
        self._answer = answer
        self._unanswered: set[asyncio.Task[None]] = set()

    def take(self, asker: bytes, data: bytes) -> None:
        try:
            answer = self._answer(_decode_question(data))
        except InvalidRequestError:
            return
        if not asyncio.iscoroutine(answer):
            self._mailbox.send(encode(answer), to=asker)
        elif len(self._unanswered) < _MOST_UNANSWERED:
            self._unanswered.add(task := asyncio.create_task(self._send_later(answer, asker)))
            task.add_done_callback(self._unanswered.discard)
        else:
            answer.close()

    async def _send_later(self, answer: Coroutine[Any, Any, object], asker: bytes) -> None:
        self._mailbox.send(encode(await answer), to=asker)
