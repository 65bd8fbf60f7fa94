"""Stands in for a Kubernetes node, which needs a container runtime: it runs each pod's command as a process.

It ignores images, volumes and limits. It leaves alone the pods of a namespace with the label `run: never`.

    python -m tests.deploy.node FOLDER PORT
"""

import asyncio
import os
import re
import ssl
import sys
from contextlib import ExitStack
from pathlib import Path

import kr8s.asyncio
from aiohttp import web
from kr8s.asyncio.objects import Node

from tests.deploy.pod_network import scheduler_address
from tests.deploy.servers import listening, running

NAME = "loopback"
RECIPES = Path(__file__).parents[2] / "deploy"


def expanded(text, variables):
    """As the kubelet does it."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


def address_of(pod):
    return scheduler_address(f"{pod.labels['dask.org/cluster-name']}-scheduler", pod.namespace)


def command_of(pod):
    """Its arguments and variables, moved to loopback and to this checkout."""
    (container,) = pod.raw["spec"]["containers"]
    address, variables = address_of(pod), {}
    for variable in container.get("env", []):
        if "valueFrom" in variable:
            kind, resource = variable["valueFrom"]["resourceFieldRef"]["resource"].split(".")
            variables[variable["name"]] = container["resources"][kind][resource]
        else:
            variables[variable["name"]] = expanded(variable.get("value", ""), variables)
    if "DASK_SCHEDULER_ADDRESS" in variables:
        variables["DASK_SCHEDULER_ADDRESS"] = f"tcp://{address}:8786"
    if "nvidia.com/gpu" in container["resources"].get("limits", {}):
        variables["CUDA_VISIBLE_DEVICES"] = "0"
    arguments = [expanded(argument, variables) for argument in container["args"]]
    # In a pod these listen on every address, which here would be the machine's.
    arguments += {
        "scheduler": ["--dashboard-address", f"{address}:8787"],
        "worker": ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"],
    }.get(pod.labels["dask.org/component"], [])
    return [each.replace("0.0.0.0", address).replace("/opt/distrag", str(RECIPES)) for each in arguments], variables


async def run(pod, folder):
    async def report(phase, ready):
        conditions = [{"type": name, "status": str(ready)} for name in ("Ready", "ContainersReady")]
        await pod.patch({"status": {"phase": phase, "conditions": conditions}}, subresource="status")

    binding = {"metadata": {"name": pod.name}, "target": {"kind": "Node", "name": NAME}}
    async with pod.api.call_api("POST", url=f"pods/{pod.name}/binding", namespace=pod.namespace, json=binding):
        pass
    arguments, variables = command_of(pod)
    log = folder / f"{pod.namespace}.{pod.name}.log"
    with running(arguments, log, env=os.environ | variables) as process:
        await report("Running", ready := pod.labels["dask.org/component"] != "scheduler")
        while process.poll() is None:
            if not ready and (address_of(pod), 8786) in listening(process.pid):
                await report("Running", ready := True)
            await asyncio.sleep(0.3)
        await report("Failed" if process.returncode else "Succeeded", False)


async def forward_port(request):
    """The kubelet's protocol: a frame starts with its channel, and a channel's first frame names the port."""
    (pod,) = [
        pod async for pod in kr8s.asyncio.get("pods", request.match_info["pod"], namespace=request.match_info["ns"])
    ]
    port, socket = int(request.query["port"]), web.WebSocketResponse(max_msg_size=0)
    await socket.prepare(request)
    reader, writer = await asyncio.open_connection(address_of(pod), port)

    async def answer():
        for channel in (b"\0", b"\1"):
            await socket.send_bytes(channel + port.to_bytes(2, "little"))
        while data := await reader.read(1 << 15):
            await socket.send_bytes(b"\0" + data)
        await socket.close()

    with ExitStack() as stack:
        stack.callback(writer.close)
        stack.callback(asyncio.create_task(answer()).cancel)
        async for frame in socket:
            writer.write(frame.data[1:])
    return socket


async def main(folder, port):
    application, tls = web.Application(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    application.router.add_get("/portForward/{ns}/{pod}", forward_port)
    tls.load_cert_chain(folder / "server.crt", folder / "server.key")
    await (runner := web.AppRunner(application)).setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
    status = {
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
    }
    await (await Node({"metadata": {"name": NAME}, "status": status})).create()

    tasks = {}
    while True:
        idle = {each.name async for each in kr8s.asyncio.get("namespaces", label_selector="run=never")}
        async for pod in kr8s.asyncio.get("pods", namespace=kr8s.ALL):
            if "deletionTimestamp" in pod.metadata:
                if pod.metadata.uid in tasks:
                    tasks.pop(pod.metadata.uid).cancel()
                    await pod.delete(force=True)
            elif pod.metadata.uid not in tasks and pod.namespace not in idle:
                tasks[pod.metadata.uid] = asyncio.create_task(run(pod, folder))
        for task in filter(asyncio.Task.done, tasks.values()):
            task.result()
        await asyncio.sleep(0.4)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), int(sys.argv[2])))
