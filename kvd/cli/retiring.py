"""Commands that take blocks out of the store."""

from pathlib import Path

import click

from kvd.protocol.messages import TierName

_tier = click.option("--tier", type=click.Choice(["ram", "disk"]), help="Default: both.")
_model = click.option("--model", help="As `kvd status` names it. Default: all.")


def _tell_dropped(blocks: int) -> None:
    click.echo(
        f"Dropped {blocks:,} blocks." if blocks else "Nothing to drop: `kvd status` shows what is stored."
    )


@click.command()
@_tier
@_model
def reset(runtime_dir: Path | None, tier: TierName | None, model: str | None) -> None:
    """Empty the prefix store."""
    from kvd.client.sync import Client

    with Client(runtime_dir, wait=0) as client:
        _tell_dropped(client.reset(tier=tier, model=model).result())


@click.command("reset-multimodal")
@_tier
@_model
def reset_multimodal(runtime_dir: Path | None, tier: TierName | None, model: str | None) -> None:
    """Drop the stored blocks that may depend on an image."""
    from kvd.client.sync import Client

    with Client(runtime_dir, wait=0) as client:
        _tell_dropped(client.reset_multimodal(tier=tier, model=model).result())


@click.command("load-adapter")
@click.argument("name")
@click.argument("digest", type=bytes.fromhex)
@click.option("--model", required=True, help="As `kvd status` names it.")
def load_adapter(runtime_dir: Path | None, name: str, digest: bytes, model: str) -> None:
    """Register DIGEST, in hexadecimal, as the contents of the adapter NAME. Drops its other blocks."""
    from kvd.client.sync import Client

    with Client(runtime_dir, wait=0) as client:
        _tell_dropped(client.load_adapter(model, name, digest).result())
