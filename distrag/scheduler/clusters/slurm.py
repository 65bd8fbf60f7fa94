"""Workers in SLURM jobs, through dask-jobqueue. The scheduler runs in this process."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask.config

from distrag.scheduler.clusters.options import count, parameters, refuse_unknown, size, text, words
from distrag.scheduler.clusters.slurm_job import QuotedJob, SLURMCluster, SLURMJob, directive_value
from distrag.scheduler.clusters.workers import BYTES_PER_CORE, CORES_PER_GPU, LEAST_CORES_PER_GPU_WORKER, Worker

# Dask's dashboards ask for no password, so they stay off the farm's network.
_DASHBOARD = "127.0.0.1:0"
_JOB_OPTIONS = parameters(SLURMJob, SLURMJob.__base__) - {"scheduler", "name"}
_CLUSTER_OPTIONS = parameters(SLURMCluster) - {"job_cls"}


def start(
    gpus: int | None,
    workers: int | None,
    *,
    gpus_per_node: int | None = None,
    gpu_type: str | None = None,
    image: str | Path | None = None,
    env: dict[str, str] | None = None,
    threads_per_worker: int | None = None,
    **options: Any,
) -> Any:
    refuse_unknown("slurm", options, parameters(start) | _JOB_OPTIONS | _CLUSTER_OPTIONS, "dask_jobqueue.SLURMCluster")

    def chosen(name: str, default: Any = None) -> Any:
        """What the call says, else the site's jobqueue.yaml, else the default."""
        configured = dask.config.get(f"jobqueue.{options.get('config_name') or 'slurm'}.{name}", None)
        return next((value for value in (options.get(name), configured) if value is not None), default)

    on_gpu, wanted, gpus_of_job = gpus != 0, workers or gpus or 0, 0
    if on_gpu:
        if "processes" in options:
            raise TypeError("a job's GPUs set its number of workers; pass gpus_per_node= instead of processes=")
        if gpus and wanted % gpus:
            raise ValueError(
                f"workers must be a multiple of gpus, so that each GPU has as many: not {wanted} on {gpus}"
            )
        gpus_of_job = count("gpus_per_node", 1 if gpus_per_node is None else gpus_per_node)
        processes = gpus_of_job * (wanted // gpus if gpus else 1)
        enough = max(CORES_PER_GPU * gpus_of_job, LEAST_CORES_PER_GPU_WORKER * processes)
        cores = count("cores", chosen("cores", enough), least=processes)
    else:
        if gpus_per_node or gpu_type:
            raise ValueError("gpus=0 starts CPU workers; leave out gpus_per_node and gpu_type")
        cores = count("cores", chosen("cores", chosen("processes", 1)))
        processes = count("processes", chosen("processes", cores))
        count("cores", cores, least=processes)
    if wanted % processes:
        asked, setting = ("gpus", "gpus_per_node") if on_gpu else ("workers", "processes (by default, cores)")
        raise ValueError(
            f"{asked} must be a multiple of {setting}: each job brings {gpus_of_job or processes}, "
            f"not {gpus or wanted} in all"
        )

    worker = Worker(on_gpu, cores // processes)
    resource = ":".join(filter(None, ["gpu", gpu_type and directive_value("gpu_type", gpu_type), str(gpus_of_job)]))
    exports = [f"export {name}={shlex.quote(value)}" for name, value in worker.environment(env).items()]
    arguments = words("worker_extra_args", chosen("worker_extra_args", []))
    if on_gpu and any(argument.startswith("--lifetime") for argument in arguments):
        raise ValueError("dask-cuda's workers take no --lifetime; leave it out of worker_extra_args")
    keys = Path(os.path.expandvars(chosen("shared_temp_directory", "~"))).expanduser().absolute()
    options |= {
        # dask-jobqueue gives a worker one thread for each of `cores`, and asks SLURM for `job_cpu`.
        "cores": worker.threads(threads_per_worker) * processes,
        "job_cpu": count("job_cpu", chosen("job_cpu", cores)),
        "processes": processes,
        "memory": size("memory", chosen("memory", BYTES_PER_CORE * cores)),
        "python": _python(options.get("python"), chosen("python"), image, on_gpu, keys),
        "worker_command": options.get("worker_command", worker.module),
        "worker_extra_args": ["--dashboard-address", _DASHBOARD, *arguments],
        "job_extra_directives": [f"--gres={resource}"] * on_gpu + _lines("job_extra_directives", chosen),
        "job_script_prologue": _lines("job_script_prologue", chosen) + exports,
        "scheduler_options": {"dashboard_address": _DASHBOARD, **chosen("scheduler_options", {})},
        "security": options.get("security", True) or None,
        "shared_temp_directory": str(keys),
    }
    shared_gpus = gpus_of_job if processes > gpus_of_job else 0
    _ask_slurm({name: value for name, value in options.items() if name in _JOB_OPTIONS - {"security"}})
    return SLURMCluster(n_workers=wanted, job_cls=QuotedJob, shared_gpus=shared_gpus, **options)


def _lines(name: str, chosen: Callable[[str, object], object]) -> list[str]:
    lines = chosen(name, [])
    if not isinstance(lines, list | tuple):
        raise ValueError(f"{name} must be a list of lines, not {lines!r}")
    return [text(f"each line of {name}", line) for line in lines]


def _python(given: Any, configured: str | None, image: Any, on_gpu: bool, keys: Path) -> list[str]:
    """The command that starts Python on a node."""
    if given is not None:
        python = words("python", given if isinstance(given, list | tuple) else [given])
    elif image is not None:
        python = ["python"]
    else:
        python = shlex.split(configured) if configured else [sys.executable]
    if image is None:
        return python
    return [
        "apptainer",
        "exec",
        *["--nv"] * on_gpu,
        "--bind",
        str(keys),
        os.path.expanduser(text("image", image)),
        *python,
    ]


def _ask_slurm(job_options: dict[str, Any]) -> None:
    """Jobs are submitted in the background, where a refusal would only be logged while the user waits."""
    script = QuotedJob("tcp://127.0.0.1:0", name="trial", **job_options).job_script()
    command = shlex.split(QuotedJob.submit_command)
    if shutil.which(command[0]) is None:
        raise RuntimeError(f"{command[0]} is not on the PATH; start a SLURM cluster from one of the farm's login nodes")
    answer = subprocess.run([*command, "--test-only"], input=script, text=True, capture_output=True, check=False)
    if answer.returncode:
        directives = "\n".join(line for line in script.splitlines() if line.startswith("#SBATCH"))
        raise ValueError(
            f"SLURM refuses this job:\n{directives}\n{answer.stderr.strip()}\n"
            "Check queue, account, walltime, cores, memory and the GPUs against: sinfo -o '%P %l %c %m %G'"
        )
