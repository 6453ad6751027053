"""The messages between a client and its daemon, by socket.

Unknown fields are ignored, so the protocol grows by optional fields. VERSION changes only when the meaning
of a message does.
"""

from typing import Annotated, Literal

import msgspec

from kvd.protocol import limits
from kvd.protocol.changes import Change
from kvd.protocol.codec import Numbered
from kvd.protocol.errors import Failure, HandshakeError
from kvd.protocol.groups import GroupTicket
from kvd.protocol.spec import CacheSpec
from kvd.protocol.ticket import Meeting, Ticket

VERSION = 1
HEALTHY = "SUCCESS"
BACKGROUND = 2**31  # the priority of copies that nobody waits for

BlockIds = Annotated[bytes, msgspec.Meta(max_length=4 * limits.BLOCKS_PER_REQUEST)]  # little-endian uint32
Handles = Annotated[list[str], msgspec.Meta(min_length=1, max_length=limits.RANKS)]
Key = Annotated[bytes, msgspec.Meta(min_length=1, max_length=limits.KEY_BYTES)]
Keys = Annotated[list[Key], msgspec.Meta(max_length=limits.KEYS_PER_REQUEST)]
Label = Annotated[str, msgspec.Meta(max_length=limits.LABEL_CHARACTERS)]
Count = Annotated[int, msgspec.Meta(ge=0, le=limits.BLOCKS_PER_REQUEST)]
TierName = Literal["ram", "disk"]
Digest = Annotated[bytes, msgspec.Meta(min_length=1, max_length=limits.PROMPT_DIGEST_BYTES)]
PromptDigest = Annotated[bytes, msgspec.Meta(max_length=limits.PROMPT_DIGEST_BYTES)]


def require_same_version(**sides: int) -> None:
    if len(set(sides.values())) > 1:
        versions = ", ".join(f"the {side} has {version}" for side, version in sides.items())
        raise HandshakeError(f"the protocol version differs: {versions}")


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


# The data socket


class AreYouReady(Message, frozen=True):
    pass


class Ready(Message, frozen=True):
    version: int
    boot: str
    max_requests: int
    max_blocks: int
    tracing: bool


# The health socket


class Heartbeat(Message, frozen=True, omit_defaults=True):
    """With `probe`, every actor and mover is asked. The Pulse names those silent for that many seconds."""

    probe: Annotated[float, msgspec.Meta(gt=0, le=3600)] | None = None


class Pulse(Message, frozen=True):
    status: str  # HEALTHY, or why the daemon is going down


class GetStatus(Message, frozen=True):
    """Answered with a Status."""


# The memory socket


class Welcome(Message, frozen=True):
    token: bytes  # the routing id for this client's input and output sockets
    boot: str
    peer: str | None = None  # where other daemons reach this one


class Goodbye(Message, frozen=True):
    failure: Failure


class Create(Numbered, frozen=True):
    """Make an arena. Its descriptor comes with the result."""

    nbytes: Annotated[int, msgspec.Meta(gt=0)]
    device: str


class Adopt(Numbered, frozen=True):
    """Serve the arena whose descriptor comes with this message."""

    handle: str  # unguessable: whoever knows it may offer the cache's blocks
    device: str
    spec: CacheSpec
    nbytes: Annotated[int, msgspec.Meta(ge=0)] = 0  # of the arena: a GPU's descriptor does not tell
    sibling: str | None = None  # another cache of this client in the same arena, whose mapping will do


class Sleep(Numbered, frozen=True):
    """Answered once the daemon has let go of these caches' memory. An Adopt wakes one."""

    handles: Handles


class Join(Numbered, frozen=True):
    """Answered once all ranks have come, with descriptors: the group's memory, and a socket to each other."""

    group: GroupTicket
    rank: int


MemoryRequest = Create | Adopt | Sleep | Join


# The input socket


class Transfer(Numbered, frozen=True, kw_only=True, omit_defaults=True):
    """The base of requests that move KV. Both fields are an API caller's text."""

    request_id: Label = ""  # the engine's
    traceparent: Label = ""  # W3C trace context

    @property
    def operation(self) -> str:
        return type(self).__name__.lower()


class Offer(Transfer, frozen=True):
    handles: Handles
    blocks: BlockIds
    prompt: PromptDigest
    tell_parked: bool = False
    early: bool = False  # kernels may still write the blocks: read nothing before an Advance


class Pull(Transfer, frozen=True):
    handle: str
    ticket: Ticket
    blocks: BlockIds
    start: Annotated[int, msgspec.Meta(ge=0)]
    prompt: PromptDigest
    priority: int


class Push(Transfer, frozen=True):
    """An offer of `total` blocks whose ticket goes to a meeting. It begins as an Advance does."""

    handle: str
    ticket: Meeting
    total: Count
    blocks: BlockIds
    layers: Count | None
    prompt: PromptDigest
    tell_parked: bool = False


class Advance(Numbered, frozen=True):
    """More of the push with this id is computed: the first `layers` (None: all) of its last chunk.

    For an early offer or expectation: the kernels before it have run. For a watch: send more changes.
    """

    blocks: BlockIds  # if any, they are the next chunk
    layers: Count | None


class Expect(Transfer, frozen=True):
    """A pull of whichever ticket comes to a meeting."""

    handle: str
    ticket: Meeting
    blocks: BlockIds
    start: Count
    prompt: PromptDigest
    priority: int
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None  # None: a lease
    early: bool = False  # kernels may still use the blocks: write nothing before an Advance


class Hold(Numbered, frozen=True):
    ticket: Ticket


class Release(Numbered, frozen=True):
    ticket: Ticket


class HoldPush(Numbered, frozen=True):
    ticket: Meeting


class ReleasePush(Numbered, frozen=True):
    ticket: Meeting


class Save(Transfer, frozen=True):
    handles: Handles
    keys: Keys
    blocks: BlockIds
    priority: int
    tenant: Digest | None = None  # the SHA-256 of its cache salt
    adapter: tuple[Label, Digest] | None = None  # its name, and a digest of its contents
    images_from: Count | None = 0  # the first key that may depend on an image. None: no key does


class Lookup(Numbered, frozen=True):
    handle: str
    keys: Keys


class Reserve(Numbered, frozen=True):
    """A lookup whose hits stay until it is aborted, or a lease has passed."""

    handle: str
    keys: Keys


class ReserveAny(Reserve, frozen=True):
    """Its hits need not lead. The answer has a byte for each key: 1 if it is held."""


class Load(Transfer, frozen=True):
    handle: str
    keys: Keys
    blocks: BlockIds
    priority: int


class Reset(Numbered, frozen=True):
    tier: TierName | None
    model: str | None


class ResetMultimodal(Reset, frozen=True):
    """A kind of its own, since a daemon that ignored a field would drop everything."""


class LoadAdapter(Numbered, frozen=True):
    model: str
    name: Label
    digest: Digest


class Watch(Numbered, frozen=True):
    """Of the stored blocks of this cache's model. Answered with no changes; each Advance allows a batch."""

    handle: str


class Retell(Numbered, frozen=True):
    """Have the watch with this id report which of these keys are held, as if they had just been stored."""

    keys: Keys


class Free(Numbered, frozen=True):
    handle: str


class Abort(Numbered, frozen=True):
    """End the request with this id as soon as is safe. That request's own result is the answer."""


HandoffRequest = Offer | Pull | Push | Expect | Hold | Release | HoldPush | ReleasePush
StoreRequest = Save | Lookup | Reserve | ReserveAny | Load | Reset | ResetMultimodal | LoadAdapter | Watch
Amendment = Abort | Advance | Retell  # of an earlier request, with no result of its own
Request = HandoffRequest | StoreRequest | Free | Amendment


# The output socket


class Subscribe(Message, frozen=True):
    """Answered with an empty batch: from then on, the client's results can reach it."""


class Result(Numbered, frozen=True, omit_defaults=True):
    """The end of a request. Offers, expectations and reservations have an answer before it."""

    failure: Failure | None = None
    value: Ticket | int | bytes | None = None
    last: bool = True
    parked: bool = False  # an offer has moved to RAM, so its blocks are free
    nbytes: int = 0  # that a transfer has moved
    changes: list[Change] | None = None  # for a watch
