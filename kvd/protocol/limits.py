"""Past any of these, a request is refused at once. docs/protocol.md lists them for users."""

MESSAGE_BYTES = 8 << 20
SMALL_MESSAGE_BYTES = 64 << 10  # on the node's other sockets, and on lanes
PEER_MESSAGE_BYTES = 512 << 10  # a ticket with the most shards and the longest addresses fits
BLOCKS_PER_REQUEST = 1 << 20
REQUESTS_PER_CLIENT = 16_384  # unfinished offers, holds and pulls together
CACHES_PER_CLIENT = 256
CLIENTS = 1024
RANKS = 1024
DAEMONS_PER_TICKET = 16
MEETINGS = 1 << 16  # the least recently used makes room
GROUP_RANKS = 32
GROUP_BYTES = 4 << 30
ATTACHMENT_BYTES = 256 << 20
DICT_DEPTH = 32
PEERS = 256
INBOUND_LANES = 2048
FINGERPRINT_BYTES = 32 << 10
LABEL_CHARACTERS = 512  # of a request id; the client keeps the end of a longer one
PROMPT_DIGEST_BYTES = 64
KEYS_PER_REQUEST = 1 << 16
KEY_BYTES = 32  # the client hashes longer ones
STORED_MODELS = 64  # in each tier
BLOCKS_PER_MODEL = 1 << 24  # in each tier
ADAPTERS = 1 << 14  # that the store remembers as loaded; the oldest makes room
WATCHES = 64  # of the store's changes
KEYS_PER_WATCH = 1 << 16  # in changes not yet taken; past that, the watcher is told that it lost some
