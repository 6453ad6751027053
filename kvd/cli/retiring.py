"""Commands that take only some blocks out of the store."""

from pathlib import Path

import click

from kvd.protocol.messages import TierName


@click.command("reset-multimodal")
@click.option("--tier", type=click.Choice(["ram", "disk"]), help="Default: both.")
@click.option("--model", help="As `kvd status` names it. Default: all.")
def reset_multimodal(runtime_dir: Path | None, tier: TierName | None, model: str | None) -> None:
    """Drop the stored blocks that may depend on an image."""
    from kvd.client.sync import Client

    with Client(runtime_dir, wait=0) as client:
        click.echo(f"Dropped {client.reset_multimodal(tier=tier, model=model).result():,} blocks.")


@click.command("load-adapter")
@click.argument("name")
@click.argument("digest", type=bytes.fromhex)
@click.option("--model", required=True, help="As `kvd status` names it.")
def load_adapter(runtime_dir: Path | None, name: str, digest: bytes, model: str) -> None:
    """Register DIGEST, in hexadecimal, as the contents of the adapter NAME. Drops its other blocks."""
    from kvd.client.sync import Client

    with Client(runtime_dir, wait=0) as client:
        click.echo(f"Dropped {client.load_adapter(model, name, digest).result():,} blocks.")
