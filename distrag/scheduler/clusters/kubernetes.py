"""A scheduler and workers in pods, through the Dask operator."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import dask.config

from distrag.scheduler.clusters import manifests
from distrag.scheduler.clusters.options import (
    count,
    mapping,
    missing_extra,
    parameters,
    refuse_unknown,
    size,
    text,
    words,
)
from distrag.scheduler.clusters.workers import BYTES_PER_CORE, CORES_PER_GPU, Worker

try:
    import httpx
    import kr8s
    from dask_kubernetes.exceptions import ValidationError
    from dask_kubernetes.operator import KubeCluster, make_cluster_spec
    from dask_kubernetes.operator.validation import validate_cluster_name
    from kr8s.objects import NetworkPolicy
except ImportError as error:
    raise missing_extra("kubernetes", error) from error

_API = "kubernetes.dask.org/v1"
# KubeCluster ignores these when it is given a manifest, so they go into the manifest.
_IN_MANIFEST = ("scheduler_service_type", "idle_timeout", "jupyter")
_REFUSED = {
    "gpus_per_node": "each pod has one GPU, and Kubernetes places them; pass gpus= alone",
    "resources": "pass cores= and memory= for each worker",
    "worker_command": "pass worker_extra_args=",
    "custom_cluster_spec": "give a manifest of your own to dask_kubernetes.operator.KubeCluster",
    "create_mode": "KubeCluster.from_name connects to a cluster that exists",
}


def start(
    gpus: int | None,
    workers: int | None,
    *,
    image: str | None = None,
    name: str | None = None,
    namespace: str | None = None,
    cores: int | None = None,
    memory: str | int | None = None,
    env: dict[str, str] | None = None,
    threads_per_worker: int | None = None,
    worker_extra_args: list[str] | tuple[str, ...] = (),
    volumes: dict[str, str] | None = None,
    node_selector: dict[str, str] | None = None,
    pod_spec: dict[str, Any] | None = None,
    network_policy: bool = True,
    operator_namespace: str = "dask-operator",
    **options: Any,
) -> Any:
    _check(options, network_policy)
    if gpus and workers and gpus != workers:
        # The operator finds a worker's pod by the worker's name, so a pod cannot hold several.
        raise ValueError(
            f"gpus={gpus} starts {gpus} workers, not workers={workers}: each pod has one GPU and one worker; "
            "leave workers out, or pass gpus=0 for CPU workers"
        )
    name, on_gpu = _name(name), gpus != 0
    worker = Worker(on_gpu, count("cores", (CORES_PER_GPU if on_gpu else 1) if cores is None else cores))
    memory = size("memory", BYTES_PER_CORE * worker.cores if memory is None else memory)
    arguments = ["--nthreads", str(worker.threads(threads_per_worker)), "--memory-limit", str(memory)]
    arguments += map(manifests.literal, words("worker_extra_args", worker_extra_args))
    env = mapping("env", dask.config.get("kubernetes.env", override_with=env))
    if not isinstance(pod_spec or {}, Mapping) or "containers" in (pod_spec or {}):
        raise ValueError(f"pod_spec must be a dict of a pod's fields other than containers, not {pod_spec!r}")

    options = {"image": _image(image), **options}
    manifest = make_cluster_spec(
        name,
        n_workers=workers or gpus or 0,
        worker_command=["python", "-m", worker.module, *arguments],
        **{option: options[option] for option in ("image", *_IN_MANIFEST) if options.get(option) is not None},
    )
    scheduler_pod, worker_pod = (manifest["spec"][role]["spec"] for role in ("scheduler", "worker"))
    manifests.set_up_scheduler(scheduler_pod, env)
    manifests.set_up_worker(worker_pod, worker, memory, worker.environment(env), mapping("volumes", volumes or {}))
    worker_pod["nodeSelector"] = mapping("node_selector", node_selector or {})
    for pod in (scheduler_pod, worker_pod):
        for field, value in (pod_spec or {}).items():
            pod[field] = _merged(pod.get(field), value)

    api, namespace = _connect(name, dask.config.get("kubernetes.namespace", override_with=namespace))
    if network_policy:
        options["port_forward_cluster_ip"] = True
    policy = manifests.network_policy(name, text("operator_namespace", operator_namespace))
    balanced = options.get("scheduler_service_type") == "LoadBalancer"
    with (
        _guarded(NetworkPolicy(policy, namespace=namespace, api=api)) if network_policy else nullcontext(),
        nullcontext() if balanced else _phase_mended(api, name, namespace),
    ):
        return KubeCluster(namespace=namespace, custom_cluster_spec=manifest, **options)


def _check(options: dict[str, Any], network_policy: bool) -> None:
    for option, advice in _REFUSED.items():
        if option in options:
            raise TypeError(f"distrag.cluster('kubernetes') does not take {option}=; {advice}")
    known = parameters(start, KubeCluster, KubeCluster.__base__)
    refuse_unknown("kubernetes", options, known, "dask_kubernetes.operator.KubeCluster")
    suited = {"scheduler_service_type": "ClusterIP", "port_forward_cluster_ip": True, "asynchronous": False}
    for option, value in suited.items():
        if network_policy and options.get(option) not in (None, value):
            raise ValueError(
                f"{option}={options[option]!r} does not work with the NetworkPolicy that guards the scheduler; "
                "pass network_policy=False, and guard it yourself"
            )


def _name(given: Any) -> str:
    name = f"distrag-{secrets.token_hex(4)}" if given is None else text("name", given)
    try:
        validate_cluster_name(name)
    except ValidationError as error:
        raise ValueError(f"name must be at most 53 lower-case letters, digits and '-', not {name!r}") from error
    return name


def _image(given: Any) -> str:
    """The library's default image lacks distrag, but a site may have configured one that has it."""
    image = dask.config.get("kubernetes.image", override_with=given)
    defaults = [each["kubernetes"].get("image") for each in dask.config.defaults if "kubernetes" in each]
    if not image or (given is None and image in defaults):
        raise TypeError("distrag.cluster('kubernetes') needs image=, one that holds distrag; see deploy/Dockerfile")
    return text("image", image)


def _merged(ours: Any, theirs: Any) -> Any:
    if isinstance(ours, list) and isinstance(theirs, list):
        return ours + theirs
    return ours | theirs if isinstance(ours, dict) and isinstance(theirs, dict) else theirs


def _connect(name: str, namespace: str | None) -> tuple[Any, str]:
    try:
        api = kr8s.api()
        served = set(api.api_versions())
    except (ValueError, httpx.HTTPError, kr8s.APITimeoutError, kr8s.ServerError) as error:
        raise RuntimeError(
            f"Kubernetes cannot be reached ({error}); set KUBECONFIG so that `kubectl get pods` works"
        ) from error
    if _API not in served:
        raise RuntimeError(f"this Kubernetes does not serve {_API}; have the Dask operator's Helm chart installed")
    namespace = text("namespace", namespace or api.namespace)
    # KubeCluster would connect to it, ignore every option, and delete it on closing.
    if _find(api, name, namespace):
        raise ValueError(f"{namespace} already has a cluster {name}; use another name, or KubeCluster.from_name")
    return api, namespace


def _find(api: Any, name: str, namespace: str) -> list[Any]:
    return list(api.get("daskclusters", namespace=namespace, field_selector={"metadata.name": name}))


@contextmanager
def _guarded(policy: Any) -> Iterator[None]:
    """The policy is in force before the scheduler starts, and Kubernetes deletes it with the cluster."""
    try:
        policy.create()
    except kr8s.ServerError as error:
        raise RuntimeError(
            f"the NetworkPolicy that guards the scheduler cannot be made in {policy.namespace}: {error}. "
            "Check namespace=, or pass network_policy=False if the namespace is guarded already"
        ) from error
    try:
        yield
    finally:
        if owners := _find(policy.api, policy.name, policy.namespace):
            policy.set_owner(owners[0])
        else:
            policy.delete()


@contextmanager
def _phase_mended(api: Any, name: str, namespace: str) -> Iterator[None]:
    """Two of the operator's handlers race, and "Pending" may overwrite "Running". KubeCluster would then give up.

    The operator writes either only once the scheduler's service exists, and just a load balancer is ever truly pending.
    """
    started = threading.Event()

    def mend() -> None:
        was_pending = False
        while not started.wait(2):
            pending = [
                each for each in _find(api, name, namespace) if each.raw.get("status", {}).get("phase") == "Pending"
            ]
            if pending and was_pending:
                pending[0].patch({"status": {"phase": "Running"}})
            was_pending = bool(pending)

    with ThreadPoolExecutor(1) as pool:
        mending = pool.submit(mend)
        try:
            yield
        finally:
            started.set()
            mending.result()
