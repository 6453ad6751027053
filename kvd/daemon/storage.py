"""From the [store] table to a store: sizes read, defaults filled in, and what cannot fit refused."""

import os
import shutil
from pathlib import Path

from kvd.daemon.config import Quota as QuotaConfig
from kvd.daemon.config import QuotasConfig, StoreConfig
from kvd.daemon.systemd import DescriptorStore
from kvd.memory.capacity import available_memory, total_memory
from kvd.memory.movers import Movers
from kvd.protocol.errors import ConfigError, InvalidRequestError
from kvd.protocol.sizes import format_size, parse_size
from kvd.store.disk import DiskTier, state_directory
from kvd.store.feed import Feed
from kvd.store.history import History
from kvd.store.labels import short
from kvd.store.quotas import EACH, Quota, Quotas
from kvd.store.ram import RamTier
from kvd.store.store import Store

_LARGEST_DEFAULT = 16 << 30


def open_store(config: StoreConfig, quotas: QuotasConfig, movers: Movers) -> Store:
    history, feed = History(), Feed()
    in_ram, on_disk = _quotas(quotas, "memory"), _quotas(quotas, "disk")
    # The default is a share of the total, so that it is the same after a restart.
    default = min(total_memory() // 8, _LARGEST_DEFAULT)
    memory = default if config.memory is None else _size("store.memory", config.memory)
    ram = RamTier(memory, history, feed, in_ram, DescriptorStore())
    if config.memory is not None and memory > (room := available_memory() + ram.inherited_bytes):
        raise ConfigError(
            f"store.memory is {format_size(memory)}, "
            f"but the machine or cgroup has {format_size(room)} available"
        )
    directory = Path(config.disk_dir) if config.disk_dir else state_directory()
    if config.disk is not None:
        disk = _size("store.disk", config.disk)
    elif config.disk_dir:
        disk = shutil.disk_usage(next(filter(os.path.exists, (directory, *directory.parents)))).total // 10
    else:
        disk = 0
    disk_tier = DiskTier(disk, history, feed, on_disk, directory) if memory and disk else None
    return Store(history, feed, ram, disk_tier, movers)


def _quotas(config: QuotasConfig, tier: str) -> Quotas:
    def quota(key: str, name: str, sizes: QuotaConfig) -> Quota | None:
        size = getattr(sizes, tier)
        return None if size is None else Quota(name, _size(f"quotas.{key}.{tier}", size))

    quotas = Quotas(each_tenant=quota("each_tenant", EACH, config.each_tenant))
    for name, sizes in config.models.items():
        if limited := quota(f"models.{name}", name, sizes):
            quotas.models[name] = limited
    salts = {short(bytes.fromhex(sizes.salt_sha256)): name for name, sizes in config.tenants.items()}
    if len(salts) < len(config.tenants) or EACH in config.tenants:
        raise ConfigError(f"quotas.tenants: each needs a salt of its own, and a name other than {EACH!r}")
    for tenant, name in salts.items():
        if limited := quota(f"tenants.{name}", name, config.tenants[name]):
            quotas.tenants[tenant] = limited
    return quotas


def _size(key: str, size: str | int) -> int:
    try:
        return parse_size(size)
    except InvalidRequestError as error:
        raise ConfigError(f"{key}: {error}") from None
