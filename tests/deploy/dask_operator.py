"""Runs the Dask operator, with a stand-in for the cluster's DNS."""

import socket

from dask_kubernetes.operator.controller import controller
from kopf.cli import main

from tests.deploy.pod_network import scheduler_address


def resolve_services():
    lookup = socket.getaddrinfo

    def getaddrinfo(host, *arguments, **options):
        service, _, namespace = (host or "").partition(".")
        found = scheduler_address(service, namespace) if service.endswith("-scheduler") else host
        return lookup(found, *arguments, **options)

    socket.getaddrinfo = getaddrinfo


def lose_the_race_for(name):
    """By chance, the operator sometimes overwrites "Running" before anyone has seen it. For this cluster, always."""
    patch = controller.DaskCluster.patch

    async def lossy_patch(cluster, change, **options):
        if (cluster.name, change) != (name, {"status": {"phase": "Running"}}):
            await patch(cluster, change, **options)

    controller.DaskCluster.patch = lossy_patch


if __name__ == "__main__":
    resolve_services()
    lose_the_race_for("unlucky")
    main(["run", "--standalone", "--all-namespaces"])
