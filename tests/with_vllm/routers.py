"""What routers send to the two engines of a push, as keyword arguments of `SimulatedEngine.add`."""

import secrets

from kvd.protocol.address import Address


def router_address(daemon):
    if not (peer := daemon.status().peer):
        return "host:127.0.0.1,handshake:0,notify:0"
    host, port = Address.parse(peer.address)
    return f"host:{host},handshake:{port},notify:{port + 1}"


def legs(prefill_daemon, router="vllm-router"):
    common = {
        "transfer_id": f"tx-{secrets.token_hex(16)}",
        "remote_engine_id": None,
        "remote_block_ids": None,
    }
    to_prefill = common | {"do_remote_decode": True, "do_remote_prefill": False}
    to_decode = common | {"do_remote_decode": False, "do_remote_prefill": True}
    id, unused = secrets.token_hex(16), "host:127.0.0.1,handshake:1,notify:2"
    if router == "vllm-router":
        id = f"___prefill_addr_{router_address(prefill_daemon)}___decode_addr_{unused}_{id}"
    else:
        host, port = Address.parse(prefill_daemon.status().peer.address)
        to_prefill |= {"remote_host": host, "remote_port": None, "remote_handshake_port": 1}
        to_decode |= {"remote_host": host, "remote_port": port, "remote_handshake_port": port}
    return tuple({"id": id, "params": params, "max_tokens": 1} for params in (to_prefill, to_decode))
