"""The disk tier's index, in SQLite. Used by one thread at a time.

It is only a hint: a row counts for nothing unless its block's checksum, which covers the key, is right. So
rows and blocks may reach the disk in any order.
"""

import sqlite3
from collections.abc import Iterator
from pathlib import Path

import structlog

from kvd.protocol.errors import ConfigError

log = structlog.get_logger()

FORMAT = 1
Row = tuple[int, bytes, int, int, int]  # slot, key, parent's slot, depth, checksum
_SCHEMA = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA journal_size_limit = 0;
    PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS pools (id INTEGER PRIMARY KEY, model BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS blocks (
        pool INTEGER, slot INTEGER, key BLOB NOT NULL,
        parent INTEGER NOT NULL, depth INTEGER NOT NULL, checksum INTEGER NOT NULL,
        PRIMARY KEY (pool, slot)
    ) WITHOUT ROWID;
    PRAGMA user_version = {FORMAT};
"""


def is_damage(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


class Catalog:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._open()
        except sqlite3.Error as error:
            if not is_damage(error):
                raise ConfigError(f"cannot open {path}: {error}") from None
            self.start_afresh(error)

    def _open(self) -> None:
        self._path.touch(0o600)
        self._db = sqlite3.connect(self._path, check_same_thread=False)
        (found,) = self._db.execute("PRAGMA user_version").fetchone()
        if found not in (0, FORMAT):
            raise ConfigError(
                f"{self._path.parent} has store format {found}, and this kvd reads format {FORMAT}: "
                "upgrade kvd, or delete that directory"
            )
        self._db.executescript(_SCHEMA)

    def start_afresh(self, cause: Exception) -> None:
        log.error("the disk tier's index is damaged, so the tier starts empty", cause=str(cause))
        self._db.close()
        for file in self._path.parent.glob(f"{self._path.name}*"):
            file.unlink()
        self._open()

    def pools(self) -> list[tuple[int, bytes]]:
        return self._db.execute("SELECT id, model FROM pools").fetchall()

    def extent(self, pool: int) -> int:
        """One more than the highest slot in use."""
        query = "SELECT coalesce(max(slot) + 1, 0) FROM blocks WHERE pool = ?"
        return int(self._db.execute(query, [pool]).fetchone()[0])

    def rows(self, pool: int) -> Iterator[list[Row]]:
        cursor = self._db.execute(
            "SELECT slot, key, parent, depth, checksum FROM blocks WHERE pool = ?", [pool]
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
                "REPLACE INTO blocks VALUES (?, ?, ?, ?, ?, ?)", [(pool, *row) for row in rows]
            )

    def remove_rows(self, pool: int, slots: list[int]) -> None:
        with self._db:
            self._db.executemany("DELETE FROM blocks WHERE pool = ? AND slot = ?", [(pool, s) for s in slots])

    def close(self) -> None:
        self._db.close()
