"""The `distrag` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import distrag


def _positive(text: str) -> int:
    try:
        number = float(text)
    except ValueError:
        number = 0.0
    if number < 1 or not number.is_integer():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(number)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="distrag", description=distrag.__doc__)
    parser.add_argument("--version", action="version", version=distrag.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="run eight physics queries on a local cluster")
    demo.add_argument(
        "files", nargs="*", type=Path, metavar="FILE", help="NanoAOD files; without any, events are generated"
    )
    demo.add_argument("--events", type=_positive, default=2_000_000, help="how many to generate (default: 2,000,000)")
    demo.add_argument(
        "--output", type=Path, default=Path("distrag-demo.png"), help="the picture (default: %(default)s)"
    )
    demo.add_argument("--device", choices=("auto", "gpu", "cpu"), default="auto")
    demo.add_argument("--workers", type=_positive, help="default: one for each GPU, or else for each core")
    arguments = parser.parse_args(argv)

    from distrag.demo import run  # noqa: PLC0415 (it is slow to import)

    try:
        run.demo(arguments.files, arguments.events, arguments.output, arguments.device, arguments.workers)
    except run.BadInput as error:
        parser.exit(1, f"distrag demo: {error}\n")
