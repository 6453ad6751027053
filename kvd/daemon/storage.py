"""From the [store] table to a store: sizes read, defaults filled in, and what cannot fit refused."""

import os
import shutil
from pathlib import Path

from kvd.daemon.config import StoreConfig
from kvd.daemon.systemd import DescriptorStore
from kvd.memory.capacity import available_memory, total_memory
from kvd.memory.movers import Movers
from kvd.protocol.errors import ConfigError, InvalidRequestError
from kvd.protocol.sizes import format_size, parse_size
from kvd.store.disk import DiskTier
from kvd.store.history import History
from kvd.store.ram import RamTier
from kvd.store.store import Store

_LARGEST_DEFAULT = 16 << 30


def open_store(config: StoreConfig, movers: Movers) -> Store:
    history = History()
    # The default is a share of the total, so that it is the same after a restart.
    default = min(total_memory() // 8, _LARGEST_DEFAULT)
    memory = default if config.memory is None else _size("store.memory", config.memory)
    ram = RamTier(memory, history, DescriptorStore())
    if config.memory is not None and memory > (room := available_memory() + ram.inherited_bytes):
        raise ConfigError(
            f"store.memory is {format_size(memory)}, "
            f"but the machine or cgroup has {format_size(room)} available"
        )
    directory = Path(config.disk_dir) if config.disk_dir else _default_directory()
    if config.disk is not None:
        disk = _size("store.disk", config.disk)
    elif config.disk_dir:
        disk = shutil.disk_usage(next(filter(os.path.exists, (directory, *directory.parents)))).total // 10
    else:
        disk = 0
    return Store(history, ram, DiskTier(disk, history, directory) if memory and disk else None, movers)


def _size(key: str, size: str | int) -> int:
    try:
        return parse_size(size)
    except InvalidRequestError as error:
        raise ConfigError(f"{key}: {error}") from None


def _default_directory() -> Path:
    if state := os.environ.get("STATE_DIRECTORY"):
        return Path(state.partition(":")[0])
    return Path("/var/lib/kvd") if os.geteuid() == 0 else Path.home() / ".local/state/kvd"
