"""dask-jobqueue's SLURM job, with what users wrote quoted: the library pastes it into the script as it is."""

from __future__ import annotations

import re
import shlex
import signal
from pathlib import Path
from typing import Any

from distrag.scheduler.clusters.options import missing_extra, text, words

# Importing dask-jobqueue makes Ctrl-C exit Python, which would end a notebook's kernel.
_on_interrupt = signal.getsignal(signal.SIGINT)
try:
    import cryptography  # noqa: F401 (Dask makes the TLS keys with it)
    from dask_jobqueue import slurm
except ImportError as error:
    raise missing_extra("slurm", error) from error
if _on_interrupt is not None and signal.getsignal(signal.SIGINT) is not _on_interrupt:
    signal.signal(signal.SIGINT, _on_interrupt)

SLURMCluster, SLURMJob = slurm.SLURMCluster, slurm.SLURMJob
_IN_DIRECTIVES = ("queue", "account", "project", "walltime", "job_name", "job_mem")
_IN_COMMAND = ("name", "interface", "protocol", "local_directory", "death_timeout")
_LOGS = {"-e": "err", "-o": "out"}
# dask-cuda's command starts one worker for each GPU that it sees. To share GPUs, it is run once for each worker, with
# one GPU and the name by which dask-jobqueue knows that worker. Of two --name options, the last counts.
_SHARE_GPUS = """share_gpus() {{
  for k in $(seq 0 {last}); do
    CUDA_VISIBLE_DEVICES=$(echo "$CUDA_VISIBLE_DEVICES" | cut -d, -f$((k % {gpus} + 1))) "$@" --name {name}-$k &
  done
  wait
}}"""


def directive_value(name: str, value: Any) -> str:
    """sbatch reads quotes as a shell does, but a directive ends with its line, and backslashes are never literal."""
    if re.search(r"[\x00-\x1f\\]", written := text(name, value)):
        raise ValueError(f"{name} must be one line of text without backslashes, not {value!r}")
    return shlex.quote(written)


class QuotedJob(slurm.SLURMJob):  # type: ignore[misc]
    """With `shared_gpus`, the job's workers take that many GPUs in turn."""

    def __init__(
        self,
        scheduler: str,
        *,
        python: list[str],
        worker_extra_args: list[str],
        job_extra_directives: list[str],
        job_script_prologue: list[str],
        shared_gpus: int = 0,
        log_directory: Any = None,
        security: Any = None,
        **options: Any,
    ) -> None:
        logs = [] if log_directory is None else _log_directives(log_directory, options.get("job_name"))
        for name, value in options.items():
            if value is not None and name in _IN_DIRECTIVES:
                options[name] = directive_value(name, value)
            elif value is not None and name in _IN_COMMAND:
                options[name] = shlex.quote(text(name, value))
        arguments = words("worker_extra_args", worker_extra_args)
        keys = security.get_tls_config_for_role("worker") if security else {}
        for key in ("ca_file", "cert", "key"):
            arguments += [f"--tls-{key.replace('_', '-')}", keys[key]] if keys.get(key) else []
        if shared_gpus:
            function = _SHARE_GPUS.format(last=options["processes"] - 1, gpus=shared_gpus, name=options["name"])
            job_script_prologue, python = [*job_script_prologue, function], ["share_gpus", *python]
        super().__init__(
            shlex.quote(scheduler),
            python=shlex.join(python),
            worker_extra_args=list(map(shlex.quote, arguments)),
            job_extra_directives=[*logs, *job_extra_directives],
            job_script_prologue=job_script_prologue,
            **options,
        )


def _log_directives(directory: Any, job_name: Any) -> list[str]:
    folder = Path(text("log_directory", directory)).expanduser().absolute()
    stem = f"{folder}/{job_name or 'dask-worker'}".replace("%", "%%")
    directives = [f"{flag} {directive_value('log_directory', stem)}-%J.{end}" for flag, end in _LOGS.items()]
    folder.mkdir(parents=True, exist_ok=True)
    return directives
