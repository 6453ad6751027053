"""The disk tier's index, in SQLite. Used by one thread at a time.

It is only a hint: a row counts for nothing unless its block's checksum, which covers the key, is right. So
rows and blocks may reach the disk in any order.
"""

import sqlite3
from collections.abc import Iterator
from pathlib import Path

import structlog

from kvd.protocol.errors import ConfigError
from kvd.store.labels import LABEL

log = structlog.get_logger()

FORMAT = 2
Row = tuple[int, bytes, int, int, int, bytes]  # slot, key, parent's slot, depth, checksum, label
_SETTINGS = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_size_limit = 0; PRAGMA synchronous = FULL;"
_FORMAT_1 = """
    PRAGMA journal_mode = WAL;
    CREATE TABLE IF NOT EXISTS pools (id INTEGER PRIMARY KEY, model BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS blocks (
        pool INTEGER, slot INTEGER, key BLOB NOT NULL,
        parent INTEGER NOT NULL, depth INTEGER NOT NULL, checksum INTEGER NOT NULL,
        PRIMARY KEY (pool, slot)
    ) WITHOUT ROWID;
"""
# One transaction, which rewrites no row.
_FROM_1_TO_2 = f"""
    BEGIN;
    ALTER TABLE blocks ADD COLUMN label BLOB NOT NULL DEFAULT x'{bytes(LABEL.itemsize).hex()}';
    PRAGMA user_version = 2;
    COMMIT;
"""
_SCHEMA = _FORMAT_1 + _FROM_1_TO_2


_NO_ROOM = ("SQLITE_FULL", "SQLITE_IOERR")
_OF_THE_MACHINE = (*_NO_ROOM, "SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_PERM", "SQLITE_NOMEM")
FAILURES = sqlite3.Error, UnicodeError  # the latter from a message that quotes a damaged schema


def _is(error: Exception, kinds: tuple[str, ...]) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(kinds)


class Catalog:
    def __init__(self, path: Path) -> None:
        self._path = path
        path.touch(0o600)
        try:
            if (found := self._connect(path)) == 1:
                self._migrate()
        except FAILURES as error:
            self.start_afresh(error)
            return
        if found == 0:
            self._create()
        elif found not in (1, FORMAT):
            raise ConfigError(
                f"{path.parent} has store format {found}, and this kvd reads format {FORMAT}: "
                "upgrade kvd, or delete that directory"
            )

    def start_afresh(self, cause: Exception) -> None:
        """Unless the fault is the machine's rather than the file's."""
        if _is(cause, _OF_THE_MACHINE):
            raise ConfigError(f"cannot read {self._path}: {cause}")
        log.error("the disk tier's index is damaged, so the tier starts empty", cause=str(cause))
        self._db.close()
        for file in self._path.parent.glob(f"{self._path.name}*"):
            file.unlink()
        self._path.touch(0o600)
        self._connect(self._path)
        self._create()

    def _connect(self, path: Path | str) -> int:
        """Returns the format. Writes nothing, so that it works on a full disk."""
        self._db = sqlite3.connect(path, check_same_thread=False)
        self._db.executescript(_SETTINGS)
        return int(self._db.execute("PRAGMA user_version").fetchone()[0])

    def _create(self) -> None:
        try:
            self._db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            if not _is(error, _NO_ROOM):
                raise ConfigError(f"cannot write {self._path}: {error}") from None
            log.error("no room for the disk tier's index: the tier will not outlast this daemon")
            self._db.close()
            self._connect(":memory:")
            self._db.executescript(_SCHEMA)

    def _migrate(self) -> None:
        try:
            self._db.executescript(_FROM_1_TO_2)
        except sqlite3.Error as error:
            if not _is(error, _NO_ROOM):
                raise
            log.error("no room to upgrade the disk tier's index: new blocks will not outlast this daemon")
            self._db.rollback()
            on_disk = self._db
            self._connect(":memory:")
            on_disk.backup(self._db)
            on_disk.close()
            self._db.executescript(_FROM_1_TO_2)

    def pools(self) -> list[tuple[int, bytes]]:
        return self._db.execute("SELECT id, model FROM pools").fetchall()

    def extent(self, pool: int) -> int:
        """One more than the highest slot in use."""
        query = "SELECT coalesce(max(slot) + 1, 0) FROM blocks WHERE pool = ?"
        return int(self._db.execute(query, [pool]).fetchone()[0])

    def rows(self, pool: int) -> Iterator[list[Row]]:
        cursor = self._db.execute(
            "SELECT slot, key, parent, depth, checksum, label FROM blocks WHERE pool = ?", [pool]
        )
        while rows := cursor.fetchmany(1024):
            yield rows

    def add_pool(self, pool: int, model: bytes) -> None:
        with self._db:
            self._db.execute("INSERT OR REPLACE INTO pools VALUES (?, ?)", [pool, model])

    def remove_pool(self, pool: int) -> None:
        with self._db:
            self._db.execute("DELETE FROM pools WHERE id = ?", [pool])
            self._db.execute("DELETE FROM blocks WHERE pool = ?", [pool])

    def add_rows(self, pool: int, rows: list[Row]) -> None:
        with self._db:
            self._db.executemany(
                "REPLACE INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?)", [(pool, *row) for row in rows]
            )

    def remove_rows(self, pool: int, slots: list[int]) -> None:
        with self._db:
            self._db.executemany("DELETE FROM blocks WHERE pool = ? AND slot = ?", [(pool, s) for s in slots])

    def close(self) -> None:
        self._db.close()
