"""The `tilewise` command."""

import argparse
from collections.abc import Sequence

from tilewise.cli import bench, info, warm


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tilewise", description="Exact attention for NVIDIA GPUs and CPUs."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in (("info", info), ("bench", bench), ("warm", warm)):
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run, refuse=subparser.error)
    options = parser.parse_args(arguments)
    return int(options.run(options))
