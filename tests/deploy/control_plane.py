"""Starts and stops Kubernetes on loopback: etcd, the API server, its controllers, the Dask operator and a node."""

import secrets
import shutil
import sys
from contextlib import ExitStack, contextmanager
from importlib.resources import files

import httpx
import kr8s
import pytest
import yaml
from distributed import Security
from kr8s.objects import CustomResourceDefinition

from tests.deploy.servers import alive, reserved_ports, running, until

DEFINITIONS = files("dask_kubernetes") / "operator/deployment/helm/dask-kubernetes-operator/crds"


def flags(**values):
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]


@contextmanager
def kubernetes(folder):
    """While it runs, Kubernetes' clients in this process address it and no other."""
    with ExitStack() as stack:
        etcd_port, peer_port, api_port, node_port = stack.enter_context(reserved_ports(4))
        etcd, server = f"http://127.0.0.1:{etcd_port}", f"https://127.0.0.1:{api_port}"
        token, key, configuration = secrets.token_hex(), folder / "server.key", folder / "kubeconfig"
        _write_credentials(folder, server, token)
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("KUBECONFIG", str(configuration))
        started = []

        def start(name, *command):
            if shutil.which(command[0]) is None:
                raise RuntimeError(f"{command[0]} is not on the PATH; run these tests with make test-deploy")
            log = folder / f"{name}.log"
            started.append((stack.enter_context(running(command, log)), log))

        def ready(condition, what):
            until(lambda: all(alive(*each) for each in started) and condition(), what)

        peers = f"http://127.0.0.1:{peer_port}"
        urls = flags(listen_client_urls=etcd, advertise_client_urls=etcd, listen_peer_urls=peers)
        start("etcd", "etcd", *urls, *flags(data_dir=folder / "etcd"))
        api_flags = flags(
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=api_port,
            tls_cert_file=folder / "server.crt",
            tls_private_key_file=key,
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer=server,
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.0.0.0/24",
        )
        start("api", "kube-apiserver", *api_flags)
        ready(lambda: _is_ready(server, token), "the API server")

        for path in DEFINITIONS.iterdir():
            CustomResourceDefinition(yaml.load(path.read_text(), yaml.CSafeLoader)).create()
        ready(lambda: all(map(_is_established, kr8s.get("customresourcedefinitions"))), "the operator's definitions")
        controllers = "deployment,replicaset,garbagecollector,serviceaccount"
        controller_flags = flags(kubeconfig=configuration, controllers=controllers, secure_port=0, leader_elect="false")
        start("controllers", "kube-controller-manager", *controller_flags)
        start("operator", sys.executable, "-m", "tests.deploy.dask_operator")
        start("node", sys.executable, "-m", "tests.deploy.node", folder, node_port)
        ready(lambda: list(kr8s.get("nodes")), "the node")
        yield


def _write_credentials(folder, server, token):
    made = Security.temporary()
    (folder / "server.key").write_text(made.tls_scheduler_key)
    (folder / "server.crt").write_text(made.tls_scheduler_cert)
    (folder / "tokens.csv").write_text(f"{token},tests,tests,system:masters\n")
    configuration = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "tests", "cluster": {"server": server, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "tests", "user": {"token": token}}],
        "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests", "namespace": "default"}}],
        "current-context": "tests",
    }
    (folder / "kubeconfig").write_text(yaml.safe_dump(configuration))


def _is_ready(server, token):
    try:
        return httpx.get(f"{server}/readyz", headers={"Authorization": f"Bearer {token}"}, verify=False).is_success
    except httpx.TransportError:
        return False


def _is_established(definition):
    conditions = definition.raw.get("status", {}).get("conditions") or []
    return any(each["type"] == "Established" and each["status"] == "True" for each in conditions)
