"""What the two ends of peering need to know."""

from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network

import zmq

from kvd.peer.keys import ClusterKey, Keyring
from kvd.peer.messages import Terms
from kvd.peer.opening import KEEPALIVE_SECONDS
from kvd.peer.transports import Transport
from kvd.protocol import limits
from kvd.protocol.address import Address

Network = IPv4Network | IPv6Network


@dataclass(frozen=True)
class PeerSettings:
    listen: Address  # with an IP address as its host
    advertise: Address
    keys: Keyring
    terms: Terms
    transport: type[Transport]
    allow: list[Network]
    lanes: int
    timeout: float


def prepare_control(control: zmq.SyncSocket, address: Address, key: ClusterKey) -> None:
    """Either end of a control link, before it is bound or connected."""
    control.linger = 0
    control.ipv6 = address.is_ipv6
    control.maxmsgsize = limits.PEER_MESSAGE_BYTES
    # ZMQ drops what passes its mark. What is in flight is bounded by the clients' own limit.
    control.sndhwm = 0
    control.tcp_keepalive, control.tcp_keepalive_idle = 1, KEEPALIVE_SECONDS
    control.curve_secretkey, control.curve_publickey = key.curve_secret, key.curve_public
