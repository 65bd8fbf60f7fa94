"""The kernel cache on disk. It is disposable: an entry that is stale or damaged is rebuilt, never run.

An entry is the built kernel followed by a hash of the key and the kernel. Loaders of shared libraries and
cubins ignore those last bytes. An entry appears by a rename, so nobody sees half of one.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_SEAL_BYTES = 32
_private_lock = threading.Lock()


def directory() -> Path:
    given = os.environ.get("DISTRAG_CACHE_DIR")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "distrag")
    return Path(given or default).expanduser().absolute()


@cache
def _private_directory(reason: str) -> tempfile.TemporaryDirectory[str]:
    warnings.warn(f"kernels are not kept for later runs, because {reason}; set DISTRAG_CACHE_DIR", stacklevel=2)
    return tempfile.TemporaryDirectory(prefix="distrag-")


def _seal(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _read(path: Path, key: str) -> bytes | None:
    try:
        entry = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    return entry[:-_SEAL_BYTES] if entry[-_SEAL_BYTES:] == _seal(key, entry[:-_SEAL_BYTES]) else None


@contextmanager
def _only_builder(path: Path) -> Iterator[None]:
    """Spares the other processes a build. Nothing breaks where the file system has no locks."""
    lock = path.with_suffix(".lock")
    with lock.open("w") as handle:
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX)
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        with _private_lock:  # of two folders made at once, one would be deleted while in use
            return Path(_private_directory(f"{folder} cannot be written ({error.strerror})").name)
    return folder


def fetch(parts: tuple[str | bytes, ...], suffix: str, build: Callable[[], bytes]) -> tuple[Path, bytes]:
    """The entry's file and what was built. `parts` must hold everything that the result depends on."""
    key = hashlib.sha256(repr(parts).encode()).hexdigest()
    path = directory() / f"{key}{suffix}"
    payload = _read(path, key)
    if payload is None:
        path = _writable(path.parent) / path.name
        with _only_builder(path):
            payload = _read(path, key)
            if payload is None:
                payload = build()
                with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".part", delete=False) as file:
                    file.write(payload + _seal(key, payload))
                os.replace(file.name, path)
    return path, payload
