"""The connector in vLLM: what it costs when nothing is reused, and how soon a decode engine answers."""

import click

from tests.benchmarks.decode_leg import first_tokens
from tests.benchmarks.engine_cost import hooks, throughput

PARTS = {"hooks": hooks, "throughput": throughput, "decode-leg": first_tokens}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(parts):
    """Run these parts, or all."""
    for part in parts or PARTS:
        PARTS[part]()


if __name__ == "__main__":
    main()
