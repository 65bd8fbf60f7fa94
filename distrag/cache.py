"""The kernel cache on disk. It is disposable: an entry that is stale or damaged is rebuilt, never run.

An entry is the built kernel followed by a hash of the key and the kernel. Loaders of shared libraries and
cubins ignore those last bytes. An entry appears by a rename, so nobody sees half of one. Its access time
says when it was last used, and those unused for longest go first when the cache outgrows its bound.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dask.utils import parse_bytes

from distrag.warning import warn

_SEAL_BYTES = 32
_DEFAULT_BOUND = "2GB"
# The folder may hold the user's own files too. Locks and unfinished entries also start with their key.
_OURS = re.compile(r"[0-9a-f]{64}\..+")
# A caller loads an entry by its path after `fetch` returns, so one that was just used must stay.
_IN_USE_SECONDS = 60
_private_lock = threading.Lock()
_bytes_until_trim: dict[Path, int] = {}
# Set on a cluster's worker. Given a key and how to build its entry, it may return what another worker built.
build_once: Callable[[str, Callable[[], bytes]], bytes] | None = None


class CacheEntry(NamedTuple):
    last_used: float
    size: int
    path: Path


def directory() -> Path:
    given = os.environ.get("DISTRAG_CACHE_DIR")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "distrag")
    return Path(given or default).expanduser().absolute()


def bound() -> int:
    """The most bytes that the cache keeps."""
    given = os.environ.get("DISTRAG_CACHE_SIZE") or _DEFAULT_BOUND
    problem = f"DISTRAG_CACHE_SIZE must be a size such as '500MB', not {given!r}"
    try:
        size: int = parse_bytes(given)
    except (ValueError, OverflowError) as error:
        raise ValueError(problem) from error
    if size < 0 or not any(map(str.isdigit, given)):
        raise ValueError(problem)
    return size


def entries(folder: Path) -> list[CacheEntry]:
    """The cache's files, the one unused for longest first."""
    found = []
    for path in folder.iterdir() if folder.is_dir() else ():
        if _OURS.fullmatch(path.name):
            with suppress(FileNotFoundError):  # another process removed it
                status = path.stat()
                found.append(CacheEntry(status.st_atime, status.st_size, path))
    return sorted(found)


def _trim(folder: Path, written: int) -> None:
    """Listing the folder is slow, so it makes room for a twentieth of the bound, and waits until that is used."""
    _bytes_until_trim[folder] = _bytes_until_trim.get(folder, 0) - written
    if _bytes_until_trim[folder] >= 0:
        return
    most, found = bound(), entries(folder)
    _bytes_until_trim[folder] = room = most // 20
    excess = sum(entry.size for entry in found) + room - most
    for entry in found:
        if excess <= 0 or entry.last_used > time.time() - _IN_USE_SECONDS:
            break
        with suppress(FileNotFoundError, PermissionError):  # already gone, or another user's
            entry.path.unlink()
        excess -= entry.size


@cache
def _private_directory(reason: str) -> tempfile.TemporaryDirectory[str]:
    warn(f"kernels are not kept for later runs, because {reason}; set DISTRAG_CACHE_DIR")
    return tempfile.TemporaryDirectory(prefix="distrag-")


def _seal(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _read(path: Path, key: str) -> bytes | None:
    try:
        entry = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    with suppress(OSError):  # a cache that is read-only still serves
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
    return entry[:-_SEAL_BYTES] if entry[-_SEAL_BYTES:] == _seal(key, entry[:-_SEAL_BYTES]) else None


@contextmanager
def _only_builder(path: Path) -> Iterator[None]:
    """Spares the other processes a build. Nothing breaks where the file system has no locks."""
    lock = path.with_suffix(".lock")
    with ExitStack() as held:
        with suppress(OSError):  # where this one cannot be written, nor can the entry, and that is reported
            handle = held.enter_context(lock.open("w"))
            held.callback(lock.unlink, missing_ok=True)
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield


def _write(path: Path, key: str, payload: bytes) -> None:
    descriptor, part = tempfile.mkstemp(dir=path.parent, prefix=f"{key}.", suffix=".part")
    try:
        with open(descriptor, "wb") as file:
            file.write(payload + _seal(key, payload))
        os.replace(part, path)
    finally:
        Path(part).unlink(missing_ok=True)


def _store(path: Path, key: str, payload: bytes) -> Path:
    """A folder that is full or cannot be written gives way to one that ends with this process."""
    try:
        _write(path, key, payload)
    except OSError as error:
        with _private_lock:  # of two folders made at once, one would be deleted while in use
            private = _private_directory(f"{path.parent} cannot be written ({error.strerror})")
        _write(path := Path(private.name, path.name), key, payload)
    _trim(path.parent, len(payload) + _SEAL_BYTES)
    return path


def _key_of(parts: tuple[str | bytes, ...]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def holds(parts: tuple[str | bytes, ...], suffix: str) -> bool:
    """Whether `fetch` would find the entry on disk."""
    key = _key_of(parts)
    return _read(directory() / f"{key}{suffix}", key) is not None


def fetch(parts: tuple[str | bytes, ...], suffix: str, build: Callable[[], bytes]) -> tuple[Path, bytes]:
    """The entry's file and what was built. `parts` must hold everything that the result depends on."""
    key = _key_of(parts)
    path = directory() / f"{key}{suffix}"
    payload = _read(path, key)
    if payload is None:
        with suppress(OSError):  # `_store` meets the same error, and reports it
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _only_builder(path):
            payload = _read(path, key)
            if payload is None:
                payload = build_once(key, build) if build_once else build()
                path = _store(path, key, payload)
    return path, payload
