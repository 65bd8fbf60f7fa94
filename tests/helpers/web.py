"""A web server on loopback that can ask for a token, drop connections and leave out validators."""

import contextlib
import http.server
import re
import threading
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, parts = self.server, urlsplit(self.path)
        path = server.folder / unquote(parts.path).lstrip("/")
        with server.lock:
            server.requests.append((self.command, parts.path, self.headers.get("Range")))
            is_dropped = server.drops(len(server.requests))
            is_busy = self.command == "GET" and server.failures > 0
            server.failures -= is_busy
        if is_dropped:
            return None
        if is_busy:
            return self.send_error(503)
        given = parse_qs(parts.query).get("authz", [self.headers.get("Authorization")])[0]
        if server.token is not None and given != server.token:
            return self.send_error(403, f"refused {given}")
        if not path.exists():
            return self.send_error(404)
        if path.is_dir():
            links = [f'<a href="{x.name}{"/" * x.is_dir()}">' for x in path.iterdir()]
            return self._answer(200, "".join(['<a href="?C=N">', *links]).encode(), {"Content-Type": "text/html"})
        content, wanted = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        headers = {"ETag": f'"{path.stat().st_mtime_ns}"'} if server.validators else {}
        if not wanted or not server.ranges:
            return self._answer(200, content, headers)
        if int(wanted[1]) >= len(content):
            return self.send_error(416)
        return self._answer(206, content[int(wanted[1]) : int(wanted[2]) + 1], headers)

    do_HEAD = do_GET

    def _answer(self, status, content, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(content))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def serving(folder, ranges=True, validators=True, token=None):
    """It lists its `requests`, drops those for whose number `drops` is true, and gives `failures` GETs a 503."""
    server = _Server(("127.0.0.1", 0), _Handler)
    server.folder, server.ranges, server.validators, server.token = Path(folder), ranges, validators, token
    server.requests, server.drops, server.lock = [], lambda number: False, threading.Lock()
    server.failures, server.url = 0, f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
