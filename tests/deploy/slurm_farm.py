"""Starts and stops a SLURM farm of two nodes on loopback. Their GPUs are only declared."""

import getpass
import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.deploy.servers import alive, reserved_ports, running, until

NODES = ("node1", "node2")
GPUS = 4
CONFIGURATION = """
ClusterName=distrag
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
GresTypes=gpu
NodeName=DEFAULT CPUs=32 RealMemory=262144 Gres=gpu:h100:{gpus}
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=cpu Nodes=ALL Default=YES
PartitionName=gpu Nodes=ALL
"""


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def jobs():
    return output("squeue", "--noheader", "--format=%i").split()


def cancel_all():
    if remaining := jobs():
        subprocess.run(["scancel", *remaining], check=False)  # a job may have ended since
    until(lambda: not jobs(), "the jobs to end")


@contextmanager
def farm():
    """While it runs, SLURM's commands in this process address it and no other."""
    with ExitStack() as stack:
        # The path of a socket must be short, which pytest's folders are not.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        _configure(folder, stack.enter_context(reserved_ports(3)))
        environment = stack.enter_context(pytest.MonkeyPatch.context())
        environment.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        started = []

        def start(name, program, *arguments):
            path, log = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin"), folder / f"{name}.log"
            if path is None:
                raise RuntimeError(f"{program} is not installed; run these tests with make test-deploy")
            started.append((stack.enter_context(running([path, *arguments], log)), log))

        def ready(condition, what):
            until(lambda: all(alive(*each) for each in started) and condition(), what)

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munge", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        ready((folder / "munge.socket").exists, "munge")
        start("slurmctld", "slurmctld", "-D")
        for node in NODES:
            start(node, "slurmd", "-D", "-N", node)
        ready(lambda: set(output("sinfo", "--noheader", "--format=%t").split()) == {"idle"}, "the nodes")
        stack.callback(cancel_all)
        yield


def _configure(folder, ports):
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    (folder / "munge.key").chmod(0o600)
    for name in ("state", *NODES):
        (folder / name).mkdir()
    for number in range(GPUS):
        (folder / f"gpu{number}").symlink_to("/dev/null")
    (folder / "gres.conf").write_text(f"Name=gpu Type=h100 File={folder}/gpu[0-{GPUS - 1}]\n")
    settings = {"folder": folder, "ports": ports, "user": getpass.getuser(), "gpus": GPUS}
    (folder / "slurm.conf").write_text(CONFIGURATION.format(**settings))
