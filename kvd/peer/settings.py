"""What the two ends of peering need to know."""

from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network

import zmq

from kvd.peer.keys import ClusterKey
from kvd.peer.wire import KEEPALIVE_SECONDS
from kvd.protocol import limits
from kvd.protocol.address import Address

Network = IPv4Network | IPv6Network


@dataclass(frozen=True)
class PeerSettings:
    listen: Address  # with an IP address as its host
    advertise: Address
    key: ClusterKey
    allow: list[Network]
    lanes: int
    timeout: float

    def control_socket(self, context: zmq.SyncContext, kind: int, address: Address) -> zmq.SyncSocket:
        """Either end of a control link, not yet bound or connected."""
        control = context.socket(kind)
        control.linger = 0
        control.ipv6 = address.is_ipv6
        control.maxmsgsize = limits.SMALL_MESSAGE_BYTES
        # ZMQ drops what passes its mark. What is in flight is bounded by the clients' own limit.
        control.sndhwm = 0
        control.tcp_keepalive, control.tcp_keepalive_idle = 1, KEEPALIVE_SECONDS
        control.curve_secretkey, control.curve_publickey = self.key.curve_secret, self.key.curve_public
        if kind == zmq.ROUTER:
            control.curve_server = True
        else:
            control.curve_serverkey = self.key.curve_public
        return control
