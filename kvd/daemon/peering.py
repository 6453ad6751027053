"""From the [peer] table to settings that can be used: names resolved, defaults filled in."""

import re
import socket
from ipaddress import ip_address, ip_network
from pathlib import Path

import psutil

from kvd.daemon.config import PeerConfig
from kvd.peer.keys import Keyring
from kvd.peer.messages import Terms
from kvd.peer.settings import Network, PeerSettings
from kvd.peer.transports import transport_named
from kvd.protocol.address import Address
from kvd.protocol.errors import ConfigError, InvalidRequestError


def peer_settings(config: PeerConfig) -> PeerSettings:
    if config.encrypt and config.transport == "nixl":
        raise ConfigError(
            'peer.transport is "nixl", which neither encrypts KV nor checks who reads it: on a network that '
            "only the cluster can reach, write encrypt = false under [peer]"
        )
    named = _address("peer.listen", config.listen)
    listen = Address(_resolve(named.host), named.port)
    if ip_address(listen.host).is_unspecified and not (config.advertise and config.allow is not None):
        raise ConfigError(
            f"peer.listen is the wildcard {named}, so write peer.advertise (the host that peers dial) "
            "and peer.allow (the networks that this daemon may dial)"
        )
    return PeerSettings(
        listen=listen,
        advertise=_advertised(config.advertise, named.port) if config.advertise else named,
        keys=Keyring(Path(config.key_file)),
        terms=Terms(config.transport, config.encrypt),
        transport=transport_named(config.transport),
        allow=[_network_of(listen.host)] if config.allow is None else [_network(n) for n in config.allow],
        lanes=config.lanes,
        timeout=config.timeout,
    )


def _address(key: str, text: str) -> Address:
    try:
        return Address.parse(text)
    except InvalidRequestError as error:
        raise ConfigError(f"{key}: {error}") from None


def _advertised(text: str, port: int) -> Address:
    if not re.fullmatch(r"(\[.*\]|[^:]*):\d+", text):
        text = str(Address(text.strip("[]"), port))
    return _address("peer.advertise", text)


def _resolve(host: str) -> str:
    try:
        return str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"peer.listen: cannot resolve {host}: {error}") from None


def _network(text: str) -> Network:
    try:
        return ip_network(text, strict=False)
    except ValueError:
        raise ConfigError(f'peer.allow: {text!r} is not a network; write one like "10.0.0.0/24"') from None


def _network_of(host: str) -> Network:
    networks = [
        ip_network(
            (entry.address.partition("%")[0], int(ip_address(entry.netmask)).bit_count()), strict=False
        )
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and entry.netmask
    ]
    if own := [network for network in networks if ip_address(host) in network]:
        return max(own, key=lambda network: network.prefixlen)
    raise ConfigError(f"peer.listen: {host} is not an address of this machine")
