"""From the [cluster] table to a directory."""

import ssl
from pathlib import Path
from typing import TYPE_CHECKING

from kvd.daemon.config import ClusterConfig
from kvd.protocol.errors import ConfigError

if TYPE_CHECKING:
    from kvd.cluster.directory import Directory


def open_directory(config: ClusterConfig, address: str | None, boot: str) -> "Directory":
    if address is None:
        raise ConfigError("cluster.directory needs a [peer] table, through which other nodes load prefixes")
    try:
        from kvd.cluster.directory import Directory
        from kvd.cluster.server import Location
    except ImportError as error:
        raise ConfigError(
            f"cluster.directory needs the package valkey, which kvd's extra 'cluster' installs: {error}"
        ) from None
    password = _read_password(Path(config.password_file)) if config.password_file else None
    location = Location.parse(config.directory, password, config.ca_file)
    if config.ca_file:
        try:
            ssl.create_default_context(cafile=config.ca_file)
        except OSError as error:
            raise ConfigError(f"cannot use cluster.ca_file {config.ca_file}: {error.strerror}") from None
    return Directory(location, address, boot, config.patience)


def _read_password(path: Path) -> str:
    try:
        password = path.read_text("utf-8-sig").rstrip("\r\n")
    except OSError as error:
        raise ConfigError(f"cannot read cluster.password_file {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"cluster.password_file {path} is not UTF-8 text") from None
    if not password:
        raise ConfigError(f"cluster.password_file {path} is empty")
    return password
