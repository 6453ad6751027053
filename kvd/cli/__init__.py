"""The `kvd` command. Each subcommand imports what it needs when it runs, so that the probe starts quickly."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import click
import msgspec

from kvd.cli import retiring
from kvd.cli.cases import CASES
from kvd.cli.tunables import restart_tuned
from kvd.protocol.errors import KvdError
from kvd.protocol.paths import Sockets

_PROFILE_SECONDS = 30


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except KvdError as error:
            raise click.ClickException(str(error)) from None


_runtime_dir = click.option(
    "--runtime-dir",
    type=click.Path(path_type=Path, readable=False),
    help="Where the daemon's sockets are. Default: $KVD_RUNTIME_DIR, else /run/kvd for root and "
    "$XDG_RUNTIME_DIR/kvd for others.",
)
_timeout = click.option(
    "--timeout", type=click.FloatRange(0.01, 3600), default=2, show_default=True, help="Seconds to wait."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _echo_json(value: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))  # which escapes all but printable ASCII


@click.group(cls=_Commands)
@click.version_option(package_name="kvd-daemon")
def main() -> None:
    """kvd owns the KV cache of a node's vLLM engines, and moves it for them."""


@main.command()
@click.option("--config", "config_file", type=click.Path(path_type=Path), help="A TOML file.")
@_runtime_dir
@click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info")
def serve(config_file: Path | None, runtime_dir: Path | None, log_level: str) -> None:
    """Run the daemon until SIGTERM or Ctrl-C."""
    restart_tuned()
    from kvd.daemon import daemon
    from kvd.daemon.config import Config, load_config
    from kvd.daemon.logs import configure_logging

    config = load_config(config_file) if config_file else Config()
    if runtime_dir:
        config = msgspec.structs.replace(config, runtime_dir=str(runtime_dir))
    configure_logging(log_level)
    with _exiting_at_once() if config.peer and config.peer.transport == "nixl" else nullcontext():
        daemon.serve(config)


@contextmanager
def _exiting_at_once() -> Iterator[None]:
    """NIXL's wheel has a libnl of its own. Where the system's is loaded too, their exit handlers crash."""
    try:
        yield
    except KvdError as error:
        click.ClickException(str(error)).show()
        os._exit(1)
    os._exit(0)


@main.command()
@_runtime_dir
@_timeout
@_json
def health(runtime_dir: Path | None, timeout: float, as_json: bool) -> None:
    """Exit with 0 if every part of the daemon answers, else with 1 and the cause."""
    from kvd.client.probe import check_health

    cause = None
    try:
        check_health(Sockets(runtime_dir), timeout)
    except KvdError as error:
        cause = str(error)
    if as_json:
        click.echo(msgspec.json.encode({"healthy": cause is None, "cause": cause}))
    else:
        click.echo(f"unhealthy: {cause}" if cause else "healthy")
    raise SystemExit(1 if cause else 0)


@main.command()
@_runtime_dir
@_timeout
@_json
def status(runtime_dir: Path | None, timeout: float, as_json: bool) -> None:
    """Show the daemon's caches, transfers and peers."""
    from kvd.client.probe import get_status

    found = get_status(Sockets(runtime_dir), timeout)
    if as_json:
        _echo_json(found)
    else:
        from kvd.cli.show import show_status

        show_status(found)


@main.command()
@_runtime_dir
@click.option(
    "--interval",
    type=click.FloatRange(0.1, 3600),
    default=1,
    show_default=True,
    help="Seconds between views.",
)
def top(runtime_dir: Path | None, interval: float) -> None:
    """Watch transfers and the store, until Ctrl-C."""
    from kvd.cli.top import run_top

    with suppress(KeyboardInterrupt):
        run_top(Sockets(runtime_dir), interval)


@main.command()
@click.argument("request_id")
@_runtime_dir
@_timeout
@_json
def explain(request_id: str, runtime_dir: Path | None, timeout: float, as_json: bool) -> None:
    """Show a request's recent transfers. Any part of its id will do, or its trace id."""
    from kvd.cli.show import story_lines
    from kvd.client import probe

    story = probe.explain(Sockets(runtime_dir), request_id, timeout)
    if not story.steps:
        raise click.ClickException(
            f"this daemon remembers no transfer for {request_id!r}: the request moved no KV on this node, "
            "or did so too long ago or before a restart"
        )
    if as_json:
        _echo_json({"steps": story.steps, "left_out": story.left_out})
    else:
        click.echo("\n".join(story_lines(story)))


@main.group()
def profile() -> None:
    """Record the daemon's transfers and what its threads do."""


@profile.command()
@_runtime_dir
def start(runtime_dir: Path | None) -> None:
    """Start recording."""
    from kvd.client.probe import start_profile

    start_profile(Sockets(runtime_dir), _PROFILE_SECONDS)
    click.echo("Recording. `kvd profile stop FILE` writes the trace.")


@profile.command()
@click.argument("file", type=click.Path(path_type=Path))
@_runtime_dir
def stop(file: Path, runtime_dir: Path | None) -> None:
    """Stop recording, and write the trace to FILE, which must be new."""
    from kvd.client.probe import stop_profile

    try:
        with file.open("xb") as trace:  # first, since the daemon gives the trace only once
            trace.write(stop_profile(Sockets(runtime_dir), _PROFILE_SECONDS))
    except OSError as error:
        raise click.ClickException(f"cannot write {file}: {error.strerror}") from None
    except KvdError:
        file.unlink()
        raise
    click.echo(f"Wrote {file}. Open it in Perfetto or chrome://tracing.")


@main.command()
@click.argument("trace", type=click.Path(path_type=Path))
@click.argument("more_sizes", nargs=-1, metavar="[SIZE]...")
@click.option(
    "--memory", "sizes", multiple=True, required=True, metavar="SIZE", help="One or more, such as 64GiB."
)
@click.option(
    "--token-size", default="128KiB", show_default=True, help="A token's KV. The default is Llama-3-8B's."
)
@click.option(
    "--block-tokens", type=click.IntRange(1), default=512, show_default=True, help="Of the trace's blocks."
)
@_json
def replay(
    trace: Path,
    more_sizes: tuple[str, ...],
    sizes: tuple[str, ...],
    token_size: str,
    block_tokens: int,
    as_json: bool,
) -> None:
    """Show the hit rate that each size of store would give on TRACE, in Mooncake's format."""
    from kvd.cli.sizing import run_replay

    run_replay(trace, [*sizes, *more_sizes], token_size, block_tokens, as_json)


@main.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--add", is_flag=True, help="Begin a rotation: put a new key before those in FILE.")
@click.option("--retire", is_flag=True, help="End a rotation: drop all but the newest key from FILE.")
def keygen(file: Path, add: bool, retire: bool) -> None:
    """Write a new cluster key to FILE. Copy it to every node."""
    from kvd.peer import keys

    if add and retire:
        raise click.UsageError("--add and --retire are two steps: every node needs the file between them")
    if add:
        keys.add_key(file)
        then = "and wait until `kvd status` shows only the new key in use on each. Then run --retire"
    elif retire:
        keys.retire_keys(file)
        then = "which ends the rotation"
    else:
        keys.write_key_file(file)
        then = "and name it as key_file under [peer]"
    click.echo(
        f"Wrote {file}, with the key {keys.Keyring(file).newest.name}. Give every node a copy, {then}."
    )


@main.command()
@click.option("--case", "cases", type=click.Choice(list(CASES)), multiple=True, help="Default: all.")
@click.option("--rounds", type=click.IntRange(1), default=15, show_default=True)
@_json
def bench(cases: tuple[str, ...], rounds: int, as_json: bool) -> None:
    """Time pulls on this machine, through daemons of its own, and check every byte."""
    from kvd.cli.benchmark import run_benchmark

    run_benchmark([CASES[name] for name in cases or CASES], rounds, as_json)


@main.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option(
    "--tokens", type=click.IntRange(1, 512), default=32, show_default=True, help="Most to generate."
)
def demo(model: str, tokens: int) -> None:
    """Prefill in one process and decode in another, with a small real model."""
    from kvd.cli.demonstration import run_demo

    run_demo(model, tokens)


for _command in (retiring.reset, retiring.reset_multimodal, retiring.load_adapter):
    main.add_command(_runtime_dir(_command))
