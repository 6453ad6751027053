"""The disk tier. Each pool is one sparse file of equal slots; docs/store.md has the format."""

import fcntl
import os
import secrets
import sqlite3
from contextlib import suppress
from pathlib import Path

import numpy as np
import structlog
import xxhash

from kvd.memory import libc
from kvd.protocol import limits
from kvd.protocol.codec import Decoder, encode
from kvd.protocol.errors import ConfigError
from kvd.store.catalog import FAILURES, Catalog, Row
from kvd.store.feed import Feed
from kvd.store.history import History
from kvd.store.index import RECORD, Slots
from kvd.store.labels import LABEL
from kvd.store.pool import Model, Pool, spans
from kvd.store.quotas import Quotas
from kvd.store.tier import Tier

log = structlog.get_logger()

_SECTOR = 4096
_ROW_BYTES = 128  # what a block may take in the catalog
_decode_model = Decoder[Model](Model)


class DiskPool(Pool):
    def __init__(self, model: Model, slots: int, number: int, directory: Path, catalog: Catalog) -> None:
        super().__init__(model, np.zeros(slots, RECORD))
        self.path = directory / f"{number:016x}.blocks"
        self._number = number
        self._catalog = catalog
        self._stride = stride_of(model)
        self._checksums = np.zeros(slots, np.int64)
        self._fd: int | None = None
        self._erased = False

    @property
    def slot_bytes(self) -> int:
        return self._stride + _ROW_BYTES

    # On the threads that read and write

    def write(self, slot: int, key: bytes, block: memoryview) -> None:
        assert self._fd is not None
        self._checksums[slot] = self._checksum(key, block)
        written = 0
        while written < len(block):
            written += os.pwrite(self._fd, block[written:], slot * self._stride + written)

    def read(self, slot: int, key: bytes, block: memoryview) -> bool:
        """Whether `block` now holds what was written under this key."""
        assert self._fd is not None
        try:
            complete = os.preadv(self._fd, [block], slot * self._stride) == len(block)
        except OSError as error:
            log.warning("cannot read a block", path=str(self.path), cause=str(error))
            return False
        return complete and self._checksum(key, block) == self._checksums[slot]

    def _checksum(self, key: bytes, block: memoryview) -> int:
        seed = xxhash.xxh3_64_intdigest(self.model.identity.encode() + key)
        return int.from_bytes(xxhash.xxh3_64_digest(block, seed), "big", signed=True)

    # On the loop

    @property
    def is_open(self) -> bool:
        return self._fd is not None

    def rows(self, slots: Slots) -> list[Row]:
        columns = self.records["parent"][slots], self.records["depth"][slots], self._checksums[slots]
        keys = self.keys_in(slots)
        labels = self.labels[slots].view(f"V{LABEL.itemsize}")
        return list(zip(slots.tolist(), keys, *(each.tolist() for each in (*columns, labels)), strict=True))

    # Chores

    def create(self) -> None:
        """Make the file, before the first write."""
        if self._fd is None and not self._erased:
            self._catalog.add_pool(self._number, encode(self.model))
            self._open(os.O_CREAT)
        if self._fd is None:
            raise FileNotFoundError("the pool was reset")

    def reopen(self) -> None:
        self._open(0)
        for rows in self._catalog.rows(self._number):
            slots, keys, parents, depths, checksums, labels = zip(*rows, strict=True)
            at = np.array(slots)
            padded = b"".join(key.ljust(limits.KEY_BYTES) for key in keys)
            self.records["key"][at] = np.frombuffer(padded, RECORD["key"]).reshape(len(at))
            self.records["parent"][at], self.records["depth"][at] = parents, depths
            self.records["length"][at], self._checksums[at] = [len(key) for key in keys], checksums
            self.labels[at] = np.frombuffer(b"".join(labels), LABEL)

    def commit(self, rows: list[Row]) -> None:
        """Make written blocks outlast the daemon, and spare the page cache a second copy of them."""
        assert self._fd is not None
        if not self._erased:
            os.fdatasync(self._fd)
            self._catalog.add_rows(self._number, rows)
            for start, stop in spans([row[0] for row in rows]):
                os.posix_fadvise(self._fd, *self._extent(start, stop), os.POSIX_FADV_DONTNEED)

    def forget(self, slots: list[int]) -> None:
        self._catalog.remove_rows(self._number, slots)

    def discard(self, slots: list[int]) -> None:
        if self._fd is not None:
            for start, stop in spans(slots):
                libc.punch_hole(self._fd, *self._extent(start, stop))
            self.forget(slots)

    def erase(self) -> None:
        self._erased = True
        self.path.unlink(missing_ok=True)
        with suppress(sqlite3.Error):  # as on a full disk. The next start drops the rows of a missing file.
            self._catalog.remove_pool(self._number)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)

    def _open(self, flags: int) -> None:
        fd = os.open(self.path, os.O_RDWR | flags, 0o600)
        # Past the page cache, a read costs the processor a fraction. That takes whole sectors, and a file
        # system that can do it.
        if self.block_bytes == self._stride:
            with suppress(OSError):
                fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
        self._fd = fd

    def _extent(self, start: int, stop: int) -> tuple[int, int]:
        return start * self._stride, (stop - start) * self._stride


def state_directory() -> Path:
    """Where what outlasts a reboot goes by default."""
    if state := os.environ.get("STATE_DIRECTORY"):
        return Path(state.partition(":")[0])
    return Path("/var/lib/kvd") if os.geteuid() == 0 else Path.home() / ".local/state/kvd"


def stride_of(model: Model) -> int:
    return model.block.block_bytes + -model.block.block_bytes % _SECTOR


class DiskTier(Tier[DiskPool]):
    name = "disk"

    def __init__(self, capacity: int, history: History, feed: Feed, quotas: Quotas, parent: Path) -> None:
        super().__init__(capacity, history, feed, quotas)
        self.directory = parent / "store"
        try:
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = os.open(self.directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            if os.fstat(self._lock).st_uid != os.geteuid():
                raise ConfigError(
                    f"{self.directory} belongs to another user, who could read all that is stored"
                )
            os.fchmod(self._lock, 0o700)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._catalog = Catalog(self.directory / "index.sqlite")
        except BlockingIOError:
            raise ConfigError(f"another kvd is using store.disk_dir {parent}") from None
        except OSError as error:
            raise ConfigError(f"cannot use store.disk_dir {parent}: {error.strerror}") from None

    def close(self) -> None:
        super().close()
        self._catalog.close()
        os.close(self._lock)

    def _pool(self, model: Model, number: int, slots: int = 1) -> DiskPool:
        slots = min(max(slots, self.capacity // stride_of(model)), limits.BLOCKS_PER_MODEL)
        return DiskPool(model, slots, number, self.directory, self._catalog)

    def _create(self, model: Model) -> DiskPool:
        return self._pool(model, secrets.randbits(63))

    async def _prepare(self, pool: DiskPool, slots: Slots) -> None:
        if not pool.is_open:
            await self.chore(pool.create)

    def _reopen(self) -> list[DiskPool]:
        pools: dict[str, DiskPool] = {}
        try:
            for number, described in self._catalog.pools():
                pool = self._reopen_one(number, described)
                if pool is None or pools.setdefault(pool.model.identity, pool) is not pool:
                    self._catalog.remove_pool(number)
        except FAILURES as error:
            while pools:
                pools.popitem()[1].close()
            self._catalog.start_afresh(error)
        for stray in set(self.directory.glob("*.blocks")) - {pool.path for pool in pools.values()}:
            stray.unlink()
        return list(pools.values())

    def _reopen_one(self, number: int, described: bytes) -> DiskPool | None:
        pool = None
        try:
            pool = self._pool(_decode_model(described), number, self._catalog.extent(number))
            pool.reopen()
        except (
            FileNotFoundError,
            ValueError,
            TypeError,
            LookupError,
            ArithmeticError,
            AttributeError,
        ) as error:
            # SQLite has no checksums, so a damaged row may hold anything.
            log.error("a pool on disk is missing or damaged, and is dropped", cause=repr(error))
            if pool:
                pool.close()
            return None
        return pool
