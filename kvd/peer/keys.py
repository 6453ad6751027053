"""The cluster key: one secret that every daemon of a cluster holds, and what is derived from it."""

import hmac
import os
import re
import secrets
from pathlib import Path

import zmq
from zmq.utils import z85

from kvd.protocol.errors import ConfigError


def write_key_file(path: Path) -> None:
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise ConfigError(f"cannot write a key to {path}: {error.strerror}") from None
    with os.fdopen(fd, "w") as file:
        print(secrets.token_hex(32), file=file)


class ClusterKey:
    def __init__(self, path: Path) -> None:
        try:
            text = path.read_text("utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise ConfigError(
                f"cannot read peer.key_file {path}: {error.strerror}; `kvd keygen FILE` makes one"
            ) from None
        if not re.fullmatch("[0-9a-fA-F]{64}", text):
            raise ConfigError(f"peer.key_file {path} is not 64 hex digits; `kvd keygen FILE` makes a key")
        if path.stat().st_mode & 0o006:
            raise ConfigError(f"peer.key_file {path} is open to every user; run `chmod 600` on it")
        self._secret = bytes.fromhex(text)
        self.curve_secret: bytes = z85.encode(self.sign(b"control link"))
        self.curve_public = zmq.curve_public(self.curve_secret)

    def sign(self, message: bytes) -> bytes:
        return hmac.digest(self._secret, message, "sha256")
