"""The Kubernetes objects that make up a cluster."""

from __future__ import annotations

from typing import Any

import dask.config
import distributed  # noqa: F401 (it loads the defaults of its configuration)

from distrag.scheduler.clusters.workers import Worker

_GPU = "nvidia.com/gpu"
_CLUSTER_LABEL = "dask.org/cluster-name"
# Together these meet Kubernetes' "restricted" Pod Security Standard.
_POD = {
    "automountServiceAccountToken": False,
    "securityContext": {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
}
_CONTAINER = {"securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}}


def literal(text: str) -> str:
    """Kubernetes expands $(NAME) in arguments and variables, and reads $$ as $."""
    return text.replace("$", "$$")


def _variables(environment: dict[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "value": literal(value)} for name, value in environment.items()]


def set_up_scheduler(pod: dict[str, Any], environment: dict[str, str]) -> None:
    # Over HTTP the operator can retire workers and adapt whatever its own version of Dask is.
    routes = dict.fromkeys([*dask.config.get("distributed.scheduler.http.routes"), "distributed.http.scheduler.api"])
    (container,) = pod["containers"]
    pod |= _POD
    container |= _CONTAINER | {
        "args": ["python", "-m", "distributed.cli.dask_scheduler", *container["args"][1:]],
        "env": _variables({"DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES": str(list(routes)), **environment}),
        "resources": {"requests": {"cpu": "1", "memory": "2Gi"}},
    }


def set_up_worker(
    pod: dict[str, Any], worker: Worker, memory: int, environment: dict[str, str], volumes: dict[str, str]
) -> None:
    """`volumes` gives the persistent volume claim to mount at each path."""
    amounts = {"cpu": str(worker.cores), "memory": str(memory)} | ({_GPU: "1"} if worker.on_gpu else {})
    names = {claim: f"claim-{number}" for number, claim in enumerate(dict.fromkeys(volumes.values()))}
    (container,) = pod["containers"]
    pod |= _POD | {
        "tolerations": [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}] * worker.on_gpu,
        "volumes": [{"name": name, "persistentVolumeClaim": {"claimName": claim}} for claim, name in names.items()],
    }
    container |= _CONTAINER | {
        "env": _variables(environment),
        "resources": {"requests": amounts, "limits": dict(amounts)},
        "volumeMounts": [{"name": names[claim], "mountPath": path} for path, claim in volumes.items()],
    }


def network_policy(name: str, operator_namespace: str) -> dict[str, Any]:
    """Only the cluster's own pods and the operator get in. Port forwarding is not subject to it."""
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": operator_namespace}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "dask-kubernetes-operator"}},
    }
    members = {"matchLabels": {_CLUSTER_LABEL: name}}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": name},
        "spec": {
            "podSelector": members,
            "policyTypes": ["Ingress"],
            "ingress": [{"from": [{"podSelector": members}, operator]}],
        },
    }
