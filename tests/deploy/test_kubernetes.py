"""`cluster("kubernetes")` and the manifests, on a real API server with the real operator."""

import asyncio
import os
import secrets
import socket
import subprocess
import sys

import kr8s
import pytest
import yaml
from dask_kubernetes.operator import KubeCluster
from distributed import Client
from kr8s.objects import Namespace

import distrag
from distrag.scheduler.clusters import manifests
from tests.deploy import control_plane, workload
from tests.deploy.servers import until
from tests.deploy.workload import AWKWARD_TEXT, RECIPES

GPU = "nvidia.com/gpu"
PLURALS = {"NetworkPolicy": "networkpolicies", "DaskCluster": "daskclusters", "DaskJob": "daskjobs"}


@pytest.fixture(scope="module", autouse=True)
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    with control_plane.kubernetes(folder):
        yield folder


def new_namespace(**labels):
    """The API server refuses its pods unless they give up root and every privilege."""
    name, labels = f"test-{secrets.token_hex(3)}", {"pod-security.kubernetes.io/enforce": "restricted", **labels}
    Namespace({"metadata": {"name": name, "labels": labels}}).create()
    until(lambda: found("serviceaccounts", name), "the namespace")
    return name


@pytest.fixture
def namespace():
    return new_namespace()


def found(kind, namespace, **selectors):
    return [each.raw for each in kr8s.get(kind, namespace=namespace, **selectors)]


def pods(namespace, component, count):
    def all_of_them():
        present = found("pods", namespace, label_selector={"dask.org/component": component})
        return present if len(present) == count else None

    return until(all_of_them, f"{count} {component} pod(s)")


def container(pod):
    (only,) = pod["spec"]["containers"]
    return only


def assert_guarded(namespace, name):
    (policy,) = found("networkpolicies", namespace)
    assert policy["spec"] == manifests.network_policy(name, "dask-operator")["spec"]
    for pod in found("pods", namespace):
        assert policy["spec"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()


def assert_gpus_only_for_workers(namespace, count):
    for pod in pods(namespace, "worker", count):
        arguments, resources = container(pod)["args"], container(pod)["resources"]
        assert (
            resources["limits"]
            == resources["requests"]
            == {GPU: "1", "cpu": "8", "memory": resources["limits"]["memory"]}
        )
        assert arguments[:3] == ["python", "-m", "dask_cuda.cli"]
        assert arguments[arguments.index("--name") + 1] == "$(DASK_WORKER_NAME)"
    (scheduler,) = pods(namespace, "scheduler", 1)
    assert GPU not in str(container(scheduler)["resources"])


def worker_names(client):
    return sorted(client.run(lambda dask_worker: dask_worker.name).values())


def test_gpu_pods(namespace):
    options = {
        "env": {"NOTE": f"{AWKWARD_TEXT} $(DASK_DISTRAG__READ_THREADS)"},
        "volumes": {"/data": "nanoaod"},
        "node_selector": {"nvidia.com/gpu.product": "H100"},
        "pod_spec": {"imagePullSecrets": [{"name": "pull"}], "securityContext": {"runAsUser": 4321}},
        "worker_extra_args": ["--resources", "marked=1"],
    }
    with (
        distrag.enable(),
        distrag.cluster("kubernetes", gpus=2, image="ours:1", namespace=namespace, **options) as cluster,
        Client(cluster) as client,
    ):
        assert type(cluster) is KubeCluster
        assert_gpus_only_for_workers(namespace, 2)
        assert_guarded(namespace, cluster.name)
        pod = pods(namespace, "worker", 2)[0]
        assert container(pod)["image"] == "ours:1"
        assert [mount["mountPath"] for mount in container(pod)["volumeMounts"]] == ["/data"]
        assert [volume["persistentVolumeClaim"]["claimName"] for volume in pod["spec"]["volumes"]] == ["nanoaod"]
        assert pod["spec"]["nodeSelector"] == options["node_selector"]
        assert pod["spec"]["imagePullSecrets"] == [{"name": "pull"}]
        assert pod["spec"]["securityContext"]["runAsUser"] == 4321

        client.wait_for_workers(2, timeout=120)
        assert worker_names(client) == sorted(
            each["metadata"]["name"] for each in found("deployments", namespace) if "worker" in each["metadata"]["name"]
        )
        assert set(client.run(os.getenv, "NOTE").values()) == {options["env"]["NOTE"]}
        assert set(client.run(os.getenv, "DASK_DISTRAG__READ_THREADS").values()) == {"8"}
        assert [each["resources"] for each in client.scheduler_info()["workers"].values()] == [{"marked": 1}] * 2
        cluster.scale(1)
        pods(namespace, "worker", 1)
        until(lambda: len(client.nthreads()) == 1, "a worker to retire")
        workload.assert_computes(client)
    until(lambda: not found("pods", namespace) + found("networkpolicies", namespace), "everything to be deleted")


def test_cpu_pods_adapt(namespace):
    """The name makes the operator lose a race with itself; see `dask_operator`."""
    options = {"image": "ours:1", "namespace": namespace, "name": "unlucky", "cores": 2, "memory": "3GiB"}
    with distrag.cluster("kubernetes", gpus=0, **options) as cluster, Client(cluster) as client:
        with pytest.raises(ValueError, match="already has a cluster unlucky"):
            distrag.cluster("kubernetes", gpus=1, **options)
        assert not found("pods", namespace, label_selector={"dask.org/component": "worker"})
        cluster.adapt(minimum=0, maximum=1)
        workload.assert_computes(client)
        (pod,) = pods(namespace, "worker", 1)
        assert container(pod)["resources"]["limits"] == {"cpu": "2", "memory": str(3 * 2**30)}
        assert list(client.nthreads().values()) == [2]


def apply(recipe, namespace, edit=lambda text: text):
    for manifest in yaml.safe_load_all(edit((RECIPES / recipe).read_text())):
        url = f"{PLURALS[manifest['kind']]}?fieldValidation=Strict"

        async def post(url=url, manifest=manifest):
            api = await kr8s.asyncio.api()
            async with api.call_api("POST", manifest["apiVersion"], url=url, namespace=namespace, json=manifest):
                pass

        asyncio.run(post())


def test_the_cluster_manifest():
    namespace = new_namespace(run="never")
    apply("daskcluster.yaml", namespace)
    assert_gpus_only_for_workers(namespace, 2)
    assert_guarded(namespace, "distrag")
    (service,) = found("services", namespace)
    assert service["spec"]["selector"].items() <= pods(namespace, "scheduler", 1)[0]["metadata"]["labels"].items()


def test_the_job_manifest(namespace, logs):
    def smaller(text):
        return text.replace("replicas: 2", "replicas: 1").replace("demo.py]", 'demo.py, --events, "700"]')

    def status():
        return found("daskjobs", namespace)[0]["status"]["jobStatus"]

    apply("daskjob.yaml", namespace, smaller)
    assert_gpus_only_for_workers(namespace, 1)
    assert_guarded(namespace, "distrag-job")
    until(lambda: status() in ("Successful", "Failed"), "the job")
    workload.assert_printed((logs / f"{namespace}.distrag-job-runner.log").read_text(), 700)
    assert status() == "Successful"
    until(lambda: not found("daskclusters", namespace), "the job's cluster to be deleted")


def test_both_manifests_describe_the_same_cluster():
    cluster, job = (
        list(yaml.safe_load_all((RECIPES / name).read_text().replace("distrag-job", "distrag")))[1]
        for name in ("daskcluster.yaml", "daskjob.yaml")
    )
    assert cluster["spec"] == job["spec"]["cluster"]["spec"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"image": None}, TypeError, "needs image="),
        ({"name": "My Cluster"}, ValueError, "name must be"),
        ({"name_space": "x"}, TypeError, "did you mean 'namespace'"),
        ({"queue": "gpu"}, TypeError, "no option 'queue'"),
        ({"gpus_per_node": 4}, TypeError, "each pod has one GPU"),
        ({"workers": 4}, ValueError, "one GPU and one worker"),
        ({"resources": {}}, TypeError, "pass cores= and memory="),
        ({"cores": 0}, ValueError, "cores must be"),
        ({"memory": "much"}, ValueError, "memory must be a size"),
        ({"volumes": ["/data"]}, ValueError, "volumes must be a dict"),
        ({"pod_spec": {"containers": []}}, ValueError, "other than containers"),
        ({"scheduler_service_type": "NodePort"}, ValueError, "network_policy=False"),
        ({"namespace": "absent"}, RuntimeError, 'namespaces "absent" not found'),
        ({"pod_spec": {"priority": "high"}}, kr8s.ServerError, "priority"),
    ],
)
def test_wrong_options(options, error, message):
    with pytest.raises(error, match=message):
        distrag.cluster("kubernetes", **{"gpus": 1, "image": "ours:1", "quiet": True, **options})
    assert not found("daskclusters", "default") + found("networkpolicies", "default")


def test_a_server_that_does_not_answer(logs, tmp_path):
    configuration = yaml.safe_load((logs / "kubeconfig").read_text())
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        configuration["clusters"][0]["cluster"]["server"] = "https://{}:{}".format(*closed.getsockname())
        (tmp_path / "kubeconfig").write_text(yaml.safe_dump(configuration))
        command = [sys.executable, "-c", "import distrag; distrag.cluster('kubernetes', gpus=1, image='ours:1')"]
        environment = {**os.environ, "KUBECONFIG": str(tmp_path / "kubeconfig")}
        ended = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "set KUBECONFIG" in ended.stderr.splitlines()[-1]
