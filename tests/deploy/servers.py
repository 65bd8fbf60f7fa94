"""Starting, awaiting and stopping the processes of a test."""

import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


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
