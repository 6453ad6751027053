"""When the store was reset, so that no peer brings back what is older.

Times are this daemon's own, and ages travel between daemons as durations. So clocks need not agree.
"""

import os
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np
import structlog
from numpy.typing import NDArray

from kvd.store.labels import Labels, with_images

log = structlog.get_logger()

Births = NDArray[np.float64]  # when engines saved blocks. 0: before this daemon started
_Scope = tuple[str | None, bool]  # a model or all, and whether only blocks with images
_EVERYTHING: _Scope = None, False
_MOST_SCOPES = 1024
_EPOCH = time.time() - time.monotonic()


def now() -> float:
    """The wall clock, but for the steps that it has taken since this daemon started."""
    return _EPOCH + time.monotonic()


class Cutoffs:
    def __init__(self) -> None:
        self._times: dict[_Scope, float] = {}
        self._paths: tuple[Path, ...] = ()

    def keep_in(self, *paths: Path) -> None:
        """Take over an earlier daemon's, and leave them in each of these places for the next."""
        self._paths = paths
        for path in filter(os.path.exists, paths):
            try:
                kept = msgspec.json.decode(path.read_bytes(), type=list[tuple[_Scope, float]])
            except (OSError, ValueError, msgspec.DecodeError) as error:
                log.warning(
                    "peers' blocks from before now will not be used", path=str(path), cause=str(error)
                )
                self._times = {_EVERYTHING: now()}
                self.write()
                return
            self._times |= {scope: min(max(when, self._times.get(scope, 0)), now()) for scope, when in kept}

    def note(self, models: Iterable[str | None], only_images: bool) -> None:
        times = self._times | {(model, only_images): now() for model in models}
        self._times = times if len(times) <= _MOST_SCOPES else {_EVERYTHING: now()}

    def allow(self, names: tuple[str, ...], labels: Labels, births: Births) -> NDArray[np.bool_]:
        of_all, of_images = (
            max(self._times.get((model, only_images), 0) for model in (None, *names))
            for only_images in (False, True)
        )
        return (births >= of_all) & ((births >= of_images) | ~with_images(labels))

    def write(self) -> None:
        """Blocks. Another thread may call it, since `note` changes no dict in place."""
        for path in self._paths:
            try:
                _replace(path, msgspec.json.encode(list(self._times.items())))
            except OSError as error:
                log.error(
                    "after a restart or a reboot, peers may bring back what this reset dropped",
                    cause=str(error),
                )


def _replace(path: Path, contents: bytes) -> None:
    """Whole or not at all, and for good."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with (draft := path.with_suffix(".new")).open("wb") as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    directory = os.open(path.parent, os.O_DIRECTORY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
