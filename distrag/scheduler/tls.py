"""Keeps one lost TLS connection from closing a process's others. Dask can also load this module with `--preload`.

OpenSSL has one queue of errors for each thread, which must be empty before a read or a write. Python does not see to
that (CPython's issue 148594). So the error of a peer that went away is reported for each connection of the event loop.
"""

from __future__ import annotations

import ssl
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, wraps
from typing import Any

from tornado.iostream import SSLIOStream

from distrag.patches import WITH_CLUSTER, Patch


def separate_connections() -> None:
    WITH_CLUSTER.begin()


def dask_setup(_server: Any) -> None:
    separate_connections()


@WITH_CLUSTER.wraps("A TLS connection does not fail with an error that another one left in OpenSSL.")
def _patches() -> Iterator[Patch]:
    yield SSLIOStream, "read_from_fd", _after_emptying_queue
    yield SSLIOStream, "write_to_fd", _after_emptying_queue


def _after_emptying_queue(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @wraps(original)
    def call(stream: Any, buffer: Any) -> Any:
        # Python has no call for this, but empties the queue when it raises an `SSLError`.
        with suppress(ssl.SSLError):
            _spare_context().load_verify_locations(cadata=b"\0")
        try:
            return original(stream, buffer)
        finally:
            del buffer  # as in Tornado: a traceback that held this view would keep its buffer from being resized

    return call


@cache
def _spare_context() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
