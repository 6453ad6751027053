"""The config file. Each key's description is what an error tells the user to write."""

import difflib
import os
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from kvd.protocol.errors import ConfigError

_THREADS = max(2, min(len(os.sched_getaffinity(0)), 8))
Seconds = Annotated[float, Meta(ge=0.1, le=86_400, description="seconds, from 0.1 to 86400, without quotes")]
Count = Annotated[int, Meta(ge=1, le=64, description="a whole number from 1 to 64")]
FilePath = Annotated[str, Meta(min_length=1, pattern=r"^[^\x00]*$", description="a path in quotes")]
Size = Annotated[str | int, Meta(description='a size in quotes, such as "8GiB"')]


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class PeerConfig(Table, frozen=True):
    listen: Annotated[str, Meta(description='"HOST:PORT", such as "10.0.0.5:7420" or "[::1]:7420"')]
    key_file: Annotated[FilePath, Meta(description="the path of a file from `kvd keygen FILE`, in quotes")]
    advertise: Annotated[str, Meta(description='"HOST" or "HOST:PORT", as peers reach this node')] = ""
    allow: Annotated[list[str] | None, Meta(description='a list of networks, such as ["10.0.0.0/24"]')] = None
    encrypt: Annotated[bool, Meta(description="true or false, without quotes")] = True
    transport: Annotated[Literal["tcp", "nixl"], Meta(description='"tcp" or "nixl"')] = "tcp"
    lanes: Count = min(_THREADS, 4)
    timeout: Seconds = 10


class HandoffConfig(Table, frozen=True):
    lease: Seconds = 30
    park_after: Seconds = 1
    movers: Count = _THREADS


class StoreConfig(Table, frozen=True):
    memory: Size | None = None
    disk: Size | None = None
    disk_dir: FilePath | None = None


class Quota(Table, frozen=True):
    memory: Size | None = None
    disk: Size | None = None


class TenantQuota(Quota, frozen=True, kw_only=True):
    salt_sha256: Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{64}\Z")]


class QuotasConfig(Table, frozen=True):
    models: Annotated[
        dict[str, Quota], Meta(description='sizes by name, such as { llama = { memory = "4GiB" } }')
    ] = {}
    tenants: Annotated[
        dict[str, TenantQuota],
        Meta(
            description='sizes by name, such as { acme = { salt_sha256 = "64 hex digits", disk = "9GiB" } }'
        ),
    ] = {}
    each_tenant: Annotated[Quota, Meta(description='sizes, such as { memory = "1GiB", disk = "9GiB" }')] = (
        Quota()
    )


class ClusterConfig(Table, frozen=True):
    directory: Annotated[str, Meta(description='a URL, such as "valkey://10.0.0.2:6379"')]
    password_file: FilePath | None = None
    ca_file: FilePath | None = None
    patience: Annotated[
        float, Meta(ge=0.001, le=5, description="seconds, from 0.001 to 5, without quotes")
    ] = 0.05
    peer_patience: Seconds = 1


class ServiceConfig(Table, frozen=True):
    drain: Annotated[float, Meta(ge=0, le=3600, description="seconds, from 0 to 3600, without quotes")] = 10


class HttpConfig(Table, frozen=True):
    listen: Annotated[str, Meta(description='"HOST:PORT", such as "127.0.0.1:9420" or "[::1]:9420"')]


class TracingConfig(Table, frozen=True):
    endpoint: Annotated[
        str,
        Meta(pattern=r"^https?://\S+\Z", description='a URL, such as "http://127.0.0.1:4318/v1/traces"'),
    ]


class Config(Table, frozen=True):
    runtime_dir: FilePath | None = None
    peer: PeerConfig | None = None
    handoff: HandoffConfig = HandoffConfig()
    store: StoreConfig = StoreConfig()
    quotas: QuotasConfig = QuotasConfig()
    cluster: ClusterConfig | None = None
    service: ServiceConfig = ServiceConfig()
    http: HttpConfig | None = None
    tracing: TracingConfig | None = None


_SCHEMA = msgspec.inspect.type_info(Config)


def load_config(path: Path) -> Config:
    """Relative paths in the file are relative to the file."""
    try:
        table = tomllib.loads(text := path.read_text("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}{_quote_line(text, str(error))}") from None
    try:
        config = msgspec.convert(table, Config)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path}: {_explain(str(error))}") from None

    def beside(name: str) -> str:
        try:
            os.fsencode(name)
            return str(path.parent / Path(name).expanduser())
        except UnicodeError:
            raise ConfigError(f"{path}: the path {name!a} needs a UTF-8 locale") from None
        except RuntimeError:
            raise ConfigError(f"{path}: the path {name!r} names no user's home") from None

    replace, cluster = msgspec.structs.replace, config.cluster
    return replace(
        config,
        cluster=cluster
        and replace(
            cluster,
            password_file=cluster.password_file and beside(cluster.password_file),
            ca_file=cluster.ca_file and beside(cluster.ca_file),
        ),
        runtime_dir=config.runtime_dir and beside(config.runtime_dir),
        store=replace(config.store, disk_dir=config.store.disk_dir and beside(config.store.disk_dir)),
        peer=config.peer and replace(config.peer, key_file=beside(config.peer.key_file)),
    )


def described_keys(table: Any = _SCHEMA, prefix: str = "") -> dict[str, str]:
    """Every key and table by its dotted name, with what to write there."""
    keys: dict[str, str] = {}
    for field in table.fields:
        name, kind = prefix + field.name, field.type
        if isinstance(kind, msgspec.inspect.UnionType):
            kind = kind.types[0]
        if isinstance(kind, msgspec.inspect.StructType):
            keys |= {name: f"a [{name}] table"} | described_keys(kind, f"{name}.")
        else:
            keys[name] = kind.extra_json_schema["description"]
    return keys


def _quote_line(text: str, error: str) -> str:
    """The line that the parser names, with escapes: a no-break space or a curly quote is hard to see."""
    if not (place := re.search(r"at line (\d+), column (\d+)", error)):
        return ""
    line, column = text.split("\n")[int(place[1]) - 1], int(place[2])
    if "@" in line:  # a URL with a password, maybe
        return ""
    if (odd := line[column - 1 : column]).isascii():
        # A key file given by mistake must not be printed.
        return f": {line[:200]!a}" if re.search(r"[=:\[`]", line) else ""
    return f": {line[:200]!a} has a {unicodedata.name(odd, 'strange character').lower()}; retype it"


def _explain(error: str) -> str:
    """Turn msgspec's message into one that names the key and says what to write."""
    keys = described_keys()
    problem, _, location = error.partition(" - at `$.")
    where = re.split(r"[`\[]", location)[0]
    if inside := next((key for key in keys if key.startswith("quotas.") and where.startswith(key)), None):
        return f"{inside}: {problem}; write {keys[inside]}"
    if named := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", problem, re.DOTALL):
        key = f"{where}.{named[2]}".lstrip(".")
        if named[1] == "missing required":
            return f"{key} is missing; write {keys[key]}"
        misplaced = [known for known in keys if known.endswith(f".{named[2]}")]
        likely = misplaced or difflib.get_close_matches(key.lower(), keys, n=1, cutoff=0.8)
        hint = f"did you mean {likely[0]}?" if likely else f"the keys are {', '.join(keys)}"
        return f"unknown key {key!r}; {hint}"
    return f"{where}: {problem}; write {keys[where]}"
