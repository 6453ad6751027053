"""Cluster keys: secrets that every daemon of a cluster holds, in a file that may change while they run."""

import hmac
import os
import re
import secrets
import tempfile
from pathlib import Path

import zmq
from zmq.utils import z85

from kvd.protocol.errors import ConfigError

MOST_KEYS = 4
NAME_BYTES = 8
REREAD_SECONDS = 0.5


class ClusterKey:
    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self.name = self.sign(b"name")[:NAME_BYTES].hex()  # which is no secret
        self.curve_secret: bytes = z85.encode(self.sign(b"control link"))
        self.curve_public = zmq.curve_public(self.curve_secret)

    def sign(self, message: bytes) -> bytes:
        return hmac.digest(self.secret, message, "sha256")

    def prove(self, challenge: bytes) -> bytes:
        return self.sign(b"listener's proof" + challenge)


class Keyring:
    """The keys of a file, the newest first. A link uses the first of its dialler's that both ends have."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.by_name: dict[str, ClusterKey] = {}
        self.reread()

    @property
    def newest(self) -> ClusterKey:
        return next(iter(self.by_name.values()))

    def with_public(self, curve_public: bytes) -> ClusterKey | None:
        keys = self.by_name.values()
        return next((key for key in keys if hmac.compare_digest(key.curve_public, curve_public)), None)

    def reread(self) -> bool:
        """Whether the keys have changed. If the file is unusable, they stay."""
        found = _read(self.path)
        if found == [key.secret for key in self.by_name.values()]:
            return False
        self.by_name = {key.name: key for key in map(ClusterKey, found)}
        return True


def write_key_file(path: Path) -> None:
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise ConfigError(f"cannot write a key to {path}: {error.strerror}") from None
    with os.fdopen(fd, "w") as file:
        print(secrets.token_hex(32), file=file)


def add_key(path: Path) -> None:
    if len(found := _read(path)) >= MOST_KEYS:
        raise ConfigError(f"{path} has {MOST_KEYS} keys already; `kvd keygen --retire FILE` drops the old")
    _replace(path, [secrets.token_bytes(32), *found])


def retire_keys(path: Path) -> None:
    """All but the newest."""
    _replace(path, _read(path)[:1])


def _read(path: Path) -> list[bytes]:
    try:
        mode, lines = path.stat().st_mode, path.read_text("utf-8-sig", errors="replace").split()
    except OSError as error:
        raise ConfigError(
            f"cannot read peer.key_file {path}: {error.strerror}; `kvd keygen FILE` makes one"
        ) from None
    if not lines or not all(re.fullmatch("[0-9a-fA-F]{64}", line) for line in lines):
        raise ConfigError(f"peer.key_file {path} is not 64 hex digits a line; `kvd keygen FILE` makes a key")
    if len(found := list(dict.fromkeys(map(bytes.fromhex, lines)))) > MOST_KEYS:
        raise ConfigError(f"peer.key_file {path} has {len(found)} keys; it may have {MOST_KEYS}")
    if mode & 0o006:
        raise ConfigError(f"peer.key_file {path} is open to every user; run `chmod 600` on it")
    return found


def _replace(path: Path, keys: list[bytes]) -> None:
    """In one step, since a daemon may be reading, and with the owner and mode that let it read."""
    path = path.resolve()
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            old, new = path.stat(), Path(private, path.name)
            with new.open("w") as file:
                print(*(key.hex() for key in keys), sep="\n", file=file, flush=True)
                os.fchown(file.fileno(), old.st_uid, old.st_gid)
                os.fchmod(file.fileno(), old.st_mode)
                os.fsync(file.fileno())
            new.replace(path)
    except OSError as error:
        raise ConfigError(f"cannot replace {path}: {error.strerror}") from None
