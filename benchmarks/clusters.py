"""Local clusters for the benchmarks, and what makes times on them comparable."""

import contextlib
import logging
import os
from pathlib import Path

import dask
import psutil
from distributed import Client

import distrag

_TRIMMING = "MALLOC_TRIM_THRESHOLD_"


@contextlib.contextmanager
def client_of(**options):
    with distrag.cluster(silence_logs=logging.ERROR, **options) as cluster, Client(cluster) as client:
        yield client


@contextlib.contextmanager
def client_shared_with_peers():
    """CPU workers that keep freed memory. With Dask's default, page faults take up to half of uproot's time."""
    os.environ.pop(_TRIMMING, None)  # an earlier cluster leaves it there
    with dask.config.set({f"distributed.nanny.pre-spawn-environ.{_TRIMMING}": None}), client_of(gpus=0) as client:
        yield client


def settle(client):
    """Until the scheduler hears that a result was dropped, it answers the same graph with it. This task comes later."""
    client.submit(int, pure=False).result()


def _pin(cores):
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cores)


def give_own_cores(client, each, from_the_last=False):
    """A worker reads with every core that it can get, so without this one worker would have the host to itself."""

    def siblings(core):
        listed = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        return listed.read_text() if listed.exists() else ""

    cores = sorted(sorted(os.sched_getaffinity(0)), key=siblings)[:: -1 if from_the_last else 1]
    workers = list(client.nthreads())
    if each * len(workers) > len(cores):
        raise SystemExit(f"the workers need {each * len(workers)} cores, and there are {len(cores)}")
    apart = len(cores) // len(workers)  # so that two workers share a physical core only if they must
    for k, address in enumerate(workers):
        client.run(_pin, cores[k * apart : k * apart + each], workers=[address])
    return each
