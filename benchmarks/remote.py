"""Q3 on CPU workers over the same files from disk, from a web server and from an XRootD server, both on loopback.

python -m benchmarks.remote RESULTS FILE... [--count 32]

The files are NanoAOD, as workloads/nanoaod.py writes. Each pass reads them under names that no process has seen, and
includes building the collection. XRootD takes part if its server is on the PATH.
"""

import argparse
import contextlib
import http.server
import multiprocessing
import os
import re
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
import uuid
import warnings
from pathlib import Path

from dask.system import CPU_COUNT

import distrag
from benchmarks.clusters import client_of
from benchmarks.files import filled
from benchmarks.reporting.results import Results, Table, assert_agree
from benchmarks.reporting.timing import hardware


class Handler(http.server.BaseHTTPRequestHandler):
    """It serves one range for each request, as object stores do."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        with self.server.requests.get_lock():
            self.server.requests.value += 1
        time.sleep(self.server.delay)
        with open(self.server.folder / self.path[1:], "rb") as file:
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            start, stop = (int(wanted[1]), int(wanted[2]) + 1) if wanted else (0, os.fstat(file.fileno()).st_size)
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", str(stop - start))
            self.end_headers()
            if self.command == "GET":
                self.connection.sendfile(file, start, stop - start)

    do_HEAD = do_GET


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 1024


@contextlib.contextmanager
def web_server(folder, delay, requests):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.folder, server.delay, server.requests = folder, delay, requests
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            process.kill()


@contextlib.contextmanager
def xrootd_server(folder):
    """It answers only this machine. It refuses to run as root."""
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    (run := folder / "run").mkdir()
    if is_root := os.geteuid() == 0:
        shutil.chown(run, "nobody")
    (settings := folder / "xrootd.cfg").write_text(
        f"xrd.port {port}\nxrd.allow host localhost\nall.export / r/o\noss.localroot {folder}\n"
        f"all.adminpath {run}\nall.pidpath {run}\n"
    )
    command = ["xrootd", "-I", "v4", "-c", settings, *["-R", "nobody"] * is_root]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            if not any(f":{port} initialization completed" in line for line in process.stderr):
                raise RuntimeError("xrootd did not start")
            process.stderr.close()
            yield f"root://127.0.0.1:{port}/"
        finally:
            process.kill()


def first_pass(client, folder, address, files, count):
    """The counts, the seconds, and the seconds that the workers' cores worked."""
    names = [f"{uuid.uuid4().hex}.root" for _ in range(count)]
    for k, name in enumerate(names):
        (folder / name).symlink_to(files[k % len(files)].resolve())
    start, worked = time.perf_counter(), sum(client.run(time.process_time).values())
    counts = filled("q3", distrag.read([f"{address}/{name}" for name in names], "Events")).compute().values(flow=True)
    return counts, time.perf_counter() - start, sum(client.run(time.process_time).values()) - worked


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a folder")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=4 * CPU_COUNT, help="of files in a pass; those given are repeated")
    parser.add_argument("--delay", type=float, default=20, help="the ms that the web server adds to each request")
    parser.add_argument("--repeats", type=int, default=3)
    options, requests = parser.parse_args(), multiprocessing.Value("q")
    warnings.filterwarnings("ignore", "listed more than once")
    with contextlib.ExitStack() as stack:
        (folder := Path(stack.enter_context(tempfile.TemporaryDirectory()))).chmod(0o755)
        web = stack.enter_context(web_server(folder, options.delay / 1e3, requests))
        places = {"local": folder, f"HTTP, {options.delay:g} ms": web}
        if shutil.which("xrootd"):
            places["XRootD"] = stack.enter_context(xrootd_server(folder))
        client = stack.enter_context(client_of(gpus=0))
        stack.enter_context(distrag.enable("cpu", "raise"))
        for address in places.values():
            first_pass(client, folder, address, options.files, CPU_COUNT)
        requests.value, runs = 0, {name: [] for name in places}
        for _ in range(options.repeats):
            for name, address in places.items():
                runs[name].append(first_pass(client, folder, address, options.files, options.count))
        events = distrag.report().events
    table = Table(f"Q3, first pass over {options.count} files on {CPU_COUNT} cores of {hardware('cpu')}")
    for name, own in runs.items():
        counts, seconds, worked = zip(*own, strict=True)
        assert_agree(runs["local"][0][0], counts[-1], name)
        table.put(name, "million events a second", rate := events / statistics.median(seconds) / 1e6)
        table.put(name, "% of local", 100 * rate / table.cells["local"]["million events a second"])
        table.put(name, "workers' CPU ms for a file", 1e3 * statistics.median(worked) / options.count)
        if places[name] == web:
            table.put(name, "requests for a file", requests.value / options.repeats / options.count)
    Results(options.results).add("remote", table)


if __name__ == "__main__":
    main()
