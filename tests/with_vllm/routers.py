"""What routers send to the two engines of a hand-off."""

import secrets
from concurrent.futures import ThreadPoolExecutor

from kvd.protocol.address import Address


def router_address(daemon):
    return _moriio_address(daemon.status().peer)


def legs(prefill_daemon, router="vllm-router"):
    """Of a push, as keyword arguments of `SimulatedEngine.add`."""
    return legs_at(prefill_daemon.status().peer, router)


def legs_at(peer, router="vllm-router"):
    """`peer` is from the status of the prefill engine's daemon, which may be away by now."""
    common = {
        "transfer_id": f"tx-{secrets.token_hex(16)}",
        "remote_engine_id": None,
        "remote_block_ids": None,
    }
    to_prefill = common | {"do_remote_decode": True, "do_remote_prefill": False}
    to_decode = common | {"do_remote_decode": False, "do_remote_prefill": True}
    id, unused = secrets.token_hex(16), "host:127.0.0.1,handshake:1,notify:2"
    if router == "vllm-router":
        id = f"___prefill_addr_{_moriio_address(peer)}___decode_addr_{unused}_{id}"
    else:
        host, port = Address.parse(peer.address)
        to_prefill |= {"remote_host": host, "remote_port": None, "remote_handshake_port": 1}
        to_decode |= {"remote_host": host, "remote_port": port, "remote_handshake_port": port}
    return tuple({"id": id, "params": params, "max_tokens": 1} for params in (to_prefill, to_decode))


def pull(prefill, decode, prompt, **fields):
    """Between real engines, as is `push`."""
    return decode.complete(prompt, kv_transfer_params=prefill.prefill(prompt, **fields), **fields)


def push(peer, prefill, decode, prompt, **fields):
    to_prefill, to_decode = ({"id": leg["id"], "kv_transfer_params": leg["params"]} for leg in legs_at(peer))
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(decode.complete, prompt, **to_decode, **fields)
        prefill.complete(prompt, max_tokens=1, **to_prefill, **fields)
        return answer.result()


def _moriio_address(peer):
    if not peer:
        return "host:127.0.0.1,handshake:0,notify:0"
    host, port = Address.parse(peer.address)
    return f"host:{host},handshake:{port},notify:{port + 1}"
