"""Starting, awaiting and stopping the processes of a test."""

import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil


@contextmanager
def reserved_ports(count):
    """Linux hands these to no other socket, yet a server that names one and sets SO_REUSEADDR may listen there."""
    with ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        yield [holder.getsockname()[1] for holder in holders]


def until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.2)
    return found


def family(pid):
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def listening(pid):
    """The addresses on which a process and its descendants accept connections."""
    addresses = set()
    for process in family(pid):
        with suppress(psutil.NoSuchProcess):
            addresses |= {each.laddr for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN}
    return addresses


@contextmanager
def running(command, log, **options):
    with open(log, "w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        for member in family(process.pid) if process.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def alive(process, log):
    if process.poll() is not None:
        raise RuntimeError(f"{process.args[0]} ended:\n{log.read_text()[-3000:]}")
    return True
