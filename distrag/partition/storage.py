"""The bytes of one file, local or behind fsspec, and the errors that name it."""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

T = TypeVar("T")
# The seconds to wait before each further attempt.
RETRY_PAUSES = (0.1, 0.5, 2.0)
_PASSING = {errno.EIO, errno.EAGAIN, errno.ESTALE, errno.ETIMEDOUT, errno.EBUSY, errno.ECONNRESET}


class ReadError(Exception):
    """A file cannot give what is asked of it. The text names the file and the cause."""


class MissingFileError(ReadError, FileNotFoundError):
    pass


class UnreadableFileError(ReadError, OSError):
    pass


class UnsuitableFileError(ReadError, ValueError):
    """It lacks a tree, a column or rows, or a column has another type."""


def one_line(error: BaseException) -> str:
    """uproot's messages go on to dump the bytes and the objects that it was reading."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) < 400 else f'{text[:150]} ... {text[-200:]}'}"


@contextmanager
def blaming(url: str, activity: str) -> Iterator[None]:
    """Libraries answer damaged input with errors of any type, and seldom say which file it was."""
    try:
        yield
    except (ReadError, MemoryError, ImportError):
        raise
    except Exception as error:
        raise UnreadableFileError(f"{url} is truncated or damaged: {activity} failed with {one_line(error)}") from error


def locate(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    """The file system, or None for the local one, and the path in it."""
    if "://" not in url:
        return None, os.path.expanduser(url)
    system, path = fsspec.core.url_to_fs(url, **options)
    return None if type(system) is LocalFileSystem else system, path


def _status(error: BaseException) -> int | None:
    """fsspec calls an HTTP file missing whatever the server said, and keeps the answer as the cause."""
    return getattr(error, "status", None) or getattr(error.__cause__, "status", None)


class Storage:
    """It keeps no file open. `path` is None unless the file is local; `stamp` changes when the file does."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self.url, self._whole = url, b""
        self._system, self._path = locate(url, options)
        self.path = self._path if self._system is None else None
        self.size, self.stamp = self._retried(self._look)

    def _look(self) -> tuple[int, Any]:
        if self.path is not None:
            found = os.stat(self.path)
            if stat.S_ISDIR(found.st_mode):
                raise IsADirectoryError(errno.EISDIR, "it is a folder")
            return found.st_size, (found.st_ino, found.st_mtime_ns)
        info = self._system.info(self._path)
        if info["size"] is None:
            self._whole = self._system.cat_file(self._path)
        changes = [str(info.get(key)) for key in ("ETag", "mtime", "LastModified", "Last-Modified", "created")]
        return len(self._whole) or info["size"] or 0, tuple(changes)

    def _may_pass(self, error: Exception) -> bool:
        if self.path is not None:
            return getattr(error, "errno", None) in _PASSING
        if status := _status(error):
            return status >= 500 or status in (408, 429)
        is_final = isinstance(error, (FileNotFoundError, PermissionError, IsADirectoryError, ValueError))
        return not is_final or isinstance(error.__cause__, (ConnectionError, TimeoutError))

    def _retried(self, attempt: Callable[[], T]) -> T:
        pauses = list(RETRY_PAUSES)
        while True:
            try:
                return attempt()
            except (ReadError, MemoryError):
                raise
            except Exception as error:
                if pauses and self._may_pass(error):
                    time.sleep(pauses.pop(0))
                    continue
                if isinstance(error, FileNotFoundError) and (error.__cause__ is None or _status(error) == 404):
                    raise MissingFileError(f"{self.url} does not exist") from error
                tries = "" if pauses else f" in {len(RETRY_PAUSES) + 1} attempts"
                cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
                raise UnreadableFileError(f"{self.url} cannot be read{tries}: {one_line(cause or error)}") from error

    def is_reachable(self) -> bool:
        try:
            self.read(0, 1)
        except ReadError:
            return False
        return True

    def held_bytes(self) -> int:
        return len(self._whole)

    def descriptor(self) -> int:
        return self._retried(lambda: os.open(self._path, os.O_RDONLY))

    def read(self, start: int, stop: int) -> bytes:
        """As much of the range as the file has."""
        return self.read_many([(min(start, self.size), min(stop, self.size))])[0]

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        if self._whole:
            return [self._whole[start:stop] for start, stop in ranges]
        return self._retried(lambda: self._read_local(ranges) if self.path else self._read_remote(ranges))

    def _read_local(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        parts = []
        with open(self._path, "rb") as file:
            for start, stop in ranges:
                file.seek(start)
                parts.append(file.read(stop - start))
                if len(parts[-1]) < stop - start:
                    raise UnreadableFileError(f"{self.url} was truncated while it was being read")
        return parts

    def _read_remote(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        asked = [(start, stop) for start, stop in ranges if stop > start]
        starts, stops = [start for start, _ in asked], [stop for _, stop in asked]
        found = dict(zip(asked, self._system.cat_ranges([self._path] * len(asked), starts, stops), strict=True))
        for (start, stop), part in found.items():
            if isinstance(part, Exception):
                raise part
            if len(part) == self.size:  # a plain web server ignores ranges
                self._whole = part
                return self.read_many(ranges)
            if len(part) != stop - start:
                raise OSError(f"{len(part):,} bytes came where {stop - start:,} were asked for")
        return [found.get(each, b"") for each in ranges]
