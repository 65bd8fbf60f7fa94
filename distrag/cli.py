"""The `distrag` command."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import resources
from pathlib import Path
from typing import Any

import distrag
from distrag.doctor import check, kept_kernels
from distrag.extras import how_to_add


def _positive(text: str) -> int:
    try:
        number = float(text)
    except ValueError:
        number = 0.0
    if number < 1 or not number.is_integer():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(number)


def _parser() -> argparse.ArgumentParser:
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
    demo.set_defaults(run=_demo)

    tutorial = commands.add_parser("tutorial", help="copy the tutorial notebook here")
    tutorial.add_argument(
        "path", nargs="?", type=Path, default=Path("distrag-tutorial.ipynb"), help="default: %(default)s"
    )
    tutorial.set_defaults(run=_tutorial)

    doctor = commands.add_parser("doctor", help="check this machine or a cluster, and say how to mend what is wrong")
    doctor.add_argument("address", nargs="?", metavar="ADDRESS", help="a Dask scheduler, to check all of its workers")
    for option, holds in (("ca-file", "authority's certificate"), ("cert", "client's certificate"), ("key", "key")):
        doctor.add_argument(f"--tls-{option}", metavar="FILE", help=f"for a tls:// address, the {holds}")
    doctor.set_defaults(run=_doctor)

    cache = commands.add_parser("cache", help="show or clear the kernel cache")
    cache.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    cache.set_defaults(run=_cache)
    return parser


class _CommandError(Exception):
    """The command cannot go on; the text says why."""


def _demo(arguments: argparse.Namespace) -> None:
    from distrag.demo import run  # noqa: PLC0415 (it is slow to import)

    try:
        run.demo(arguments.files, arguments.events, arguments.output, arguments.device, arguments.workers)
    except run.BadInput as error:
        raise _CommandError(error) from error


def _tutorial(arguments: argparse.Namespace) -> None:
    notebook = resources.files("distrag.demo").joinpath("tutorial.ipynb").read_bytes()
    try:
        with arguments.path.open("xb") as file:
            file.write(notebook)
    except OSError as error:
        raise _CommandError(f"cannot write {arguments.path}: {error.strerror}; give the name of a new file") from error
    print(f"Wrote {arguments.path}. For JupyterLab and Dask's dashboard, {how_to_add('notebook')}. Then:")
    print(f"  jupyter lab {shlex.quote(str(arguments.path))}")


def _doctor(arguments: argparse.Namespace) -> None:
    with _connect(arguments) if arguments.address else nullcontext() as client:
        if not check(client):
            raise SystemExit(1)


def _connect(arguments: argparse.Namespace) -> Any:
    from distributed import Client, Security  # noqa: PLC0415 (it is slow to import)

    keys = {
        "tls_ca_file": arguments.tls_ca_file,
        "tls_client_cert": arguments.tls_cert,
        "tls_client_key": arguments.tls_key,
    }
    try:
        security = Security(**{name: path for name, path in keys.items() if path})
        # A default Client that fails to connect stays in Dask's configuration.
        return Client(arguments.address, security=security, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        raise _CommandError(
            f"cannot connect to {arguments.address}: {error}\nGive the address of a running scheduler, such as "
            "tcp://host:8786. One that starts with tls:// also needs --tls-ca-file, --tls-cert and --tls-key."
        ) from error


def _cache(arguments: argparse.Namespace) -> None:
    try:
        print(kept_kernels.clear() if arguments.action == "clear" else kept_kernels.summary())
    except (OSError, ValueError) as error:
        raise _CommandError(error) from error


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except _CommandError as error:
        parser.exit(1, f"distrag {arguments.command}: {error}\n")
