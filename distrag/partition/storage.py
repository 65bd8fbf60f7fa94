"""The bytes of one version of one file, local or behind fsspec, and the errors that name it."""

from __future__ import annotations

import errno
import os
import stat
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import xxhash

from distrag.columns.spans import File, Version, public_name
from distrag.partition import remote
from distrag.partition.remote import Range

T = TypeVar("T")
# The seconds to wait before each further attempt.
RETRY_PAUSES = (0.1, 0.5, 2.0)
_PASSING = {errno.EIO, errno.EAGAIN, errno.ESTALE, errno.ETIMEDOUT, errno.EBUSY, errno.ECONNRESET}
# So many bytes at each end of a file make its version. They hold ROOT's UUID, and the end of Parquet's footer.
_LOCAL_END, _REMOTE_END = 128 << 10, 16 << 10


class ReadError(Exception):
    """A file cannot give what is asked of it. The text names the file and the cause."""


class MissingFileError(ReadError, FileNotFoundError):
    pass


class UnreadableFileError(ReadError, OSError):
    pass


class ForbiddenFileError(UnreadableFileError, PermissionError):
    pass


class ChangedFileError(UnreadableFileError):
    """It is no longer the version that the collection was made from."""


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
    except NotImplementedError as error:
        cause = one_line(error).partition(": ")[2]
        raise UnsuitableFileError(f"{url} uses a feature that is not supported ({activity}): {cause}") from error
    except Exception as error:
        raise UnreadableFileError(f"{url} is truncated or damaged: {activity} failed with {one_line(error)}") from error


def retried(attempt: Callable[[], T], url: str, options: Mapping[str, Any] | None = None) -> T:
    """Makes further attempts after an error that may pass. What it raises names the file, and no credentials."""
    pauses, is_local = list(RETRY_PAUSES), "://" not in url
    while True:
        try:
            return attempt()
        except (ReadError, MemoryError, ImportError):
            raise
        except Exception as error:
            cause = error if is_local else remote.cause_of(error)
        if not pauses or not (getattr(cause, "errno", None) in _PASSING if is_local else remote.may_pass(cause)):
            break
        time.sleep(pauses.pop(0))
    # Out here, the library's error is not attached to ours. It may hold the whole URL.
    if isinstance(cause, FileNotFoundError):
        raise MissingFileError(f"{public_name(url)} does not exist")
    tries = "" if pauses else f" in {len(RETRY_PAUSES) + 1} attempts"
    text = one_line(cause) if is_local else f"{type(cause).__name__}: {remote.scrubbed(str(cause), url, options)}"
    kind = ForbiddenFileError if remote.is_refusal(cause) else UnreadableFileError
    raise kind(f"{public_name(url)} cannot be read{tries}: {text}")


def located(url: str, options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """The file system, or None for the local one, and the path in it. An archive's is opened here."""
    return retried(lambda: remote.locate(url, options), url, options)


def storage_of(file: File) -> Storage:
    """Raises if the file names a version, and is no longer that one."""
    system, path = located(file.url, file.options)
    return LocalStorage(file, path) if system is None else RemoteStorage(file, remote.Connection(system, path))


class Storage:
    """The bytes of one version of a file, which it does not keep open.

    `url` is without credentials, and `path` is None unless the file is local.
    Two that have the same `version` and `stamp` have the same bytes. A stamp also changes where the bytes do not.
    """

    path: str | None = None
    size: int
    version: Version
    stamp: object

    def __init__(self, file: File) -> None:
        self.url, self._file = file.name, file
        self._ends: Sequence[bytes] = ()

    def _require(self, wanted: Version | None, found: Version) -> None:
        if wanted is not None and not wanted.matches(found):
            raise self._changed(wanted.size, found.size)

    def _changed(self, before: int, now: int) -> ChangedFileError:
        how = f"{'was truncated' if now < before else 'grew'} from {before:,} to {now:,} bytes"
        how = "was replaced or written to" if now == before else how
        return ChangedFileError(f"{self.url} {how} after it was opened; open it again to read it as it is now")

    def forget_ends(self) -> None:
        """Until this call, while the metadata is read, the bytes that made the version are served from memory."""
        self._ends = ()

    def held_bytes(self) -> int:
        return 0

    def confirm(self) -> None:
        """Raises unless all that was read so far came from this version."""

    def is_reachable(self) -> bool:
        try:
            self.read(0, 1)
        except ReadError:
            return False
        return True

    def descriptor(self) -> int:
        """Only a local file has one. The caller closes it."""
        raise NotImplementedError

    def read(self, start: int, stop: int) -> bytes:
        """As much of the range as the file has."""
        return self.read_many([(min(start, self.size), min(stop, self.size))])[0]

    def read_many(self, ranges: Sequence[Range]) -> list[bytes]:
        """For a remote file, this is one round trip."""
        found = {(start, stop): b"" for start, stop in ranges if stop <= start}
        if ends := self._ends:
            for at, held in ((0, ends[0]), (self.size - len(ends[1]), ends[1])):
                found |= {(a, b): held[a - at : b - at] for a, b in ranges if at <= a < b <= at + len(held)}
        if left := [each for each in dict.fromkeys(ranges) if each not in found]:
            found.update(zip(left, self._fetch(left), strict=True))
        return [found[each] for each in ranges]

    def _fetch(self, ranges: Sequence[Range]) -> list[bytes]:
        raise NotImplementedError


def _end_ranges(size: int, length: int) -> list[Range]:
    return [(0, min(length, size)), (max(size - length, 0), size)]


def _digest(ends: Sequence[bytes]) -> bytes:
    return b"".join(map(xxhash.xxh3_64_digest, ends))


def _stamp(found: os.stat_result) -> tuple[int, ...]:
    return found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns


class LocalStorage(Storage):
    """A file on a local file system. Every name of a file has the same `inode`."""

    path: str

    def __init__(self, file: File, path: str) -> None:
        super().__init__(file)
        self.path = path
        found, self.version, self._ends = retried(self._look, path)
        self.size, self.stamp, self.inode = found.st_size, _stamp(found), found.st_ino
        self._confirmed = self.stamp
        self._require(file.version, self.version)

    def _look(self) -> tuple[os.stat_result, Version, list[bytes]]:
        found = os.stat(self.path)
        if not stat.S_ISREG(found.st_mode):
            raise OSError("it is a folder" if stat.S_ISDIR(found.st_mode) else "it is not a regular file")
        ends = self._read(_end_ranges(found.st_size, _LOCAL_END))
        dated = (found.st_ino, found.st_mtime_ns) if found.st_size > 2 * _LOCAL_END else ()
        return found, Version(found.st_size, _digest(ends), *dated), ends

    def confirm(self) -> None:
        if _stamp(retried(lambda: os.stat(self.path), self.path)) != self._confirmed:
            found, version, _ = retried(self._look, self.path)
            self._require(self.version, version)
            self._confirmed = _stamp(found)  # it was only linked, moved back or given other permissions

    def descriptor(self) -> int:
        return retried(lambda: os.open(self.path, os.O_RDONLY), self.path)

    def _fetch(self, ranges: Sequence[Range]) -> list[bytes]:
        return retried(lambda: self._read(ranges), self.path)

    def _read(self, ranges: Sequence[Range]) -> list[bytes]:
        parts = []
        with open(self.path, "rb") as file:
            for start, stop in ranges:
                file.seek(start)
                parts.append(file.read(stop - start))
                if len(parts[-1]) < stop - start:
                    raise UnreadableFileError(f"{self.url} was truncated while it was being read")
        return parts


class RemoteStorage(Storage):
    """A file behind fsspec.

    Each request also asks for the file's ends, which shows at no further round trip that it is the same version.
    Servers' own dates and tags cannot show that: some send none, and each replica of a file has its own.
    """

    def __init__(self, file: File, connection: remote.Connection) -> None:
        super().__init__(file)
        self._connection, self._whole = connection, b""
        if file.version is None:
            self._ends = retried(self._look, file.url, file.options)
        else:
            self.size, self.stamp = file.version.size, None
            self._ends = self._with_ends([])
        marked = ("whole", xxhash.xxh3_64_intdigest(self._whole)) if self._whole else ()
        self.version = Version(self.size, _digest(self._ends), *marked)
        self._require(file.version, self.version)

    def _look(self) -> list[bytes]:
        size, validators = self._connection.size_and_validators()
        if size is None:
            self._whole = self._connection.whole()
        self.size, found = len(self._whole) if size is None else size, dict[Range, bytes]()
        ends = _end_ranges(self.size, _REMOTE_END)
        self._gather(ends, found)
        # Where nothing tells whether the rest has changed, it is taken to have.
        self.stamp = () if self._whole or self.size <= 2 * _REMOTE_END else validators or uuid.uuid4().hex
        return [found[each] for each in ends]

    def held_bytes(self) -> int:
        return len(self._whole)

    def _fetch(self, ranges: Sequence[Range]) -> list[bytes]:
        *parts, head, tail = self._with_ends(ranges)
        if _digest([head, tail]) != self.version.digest:
            self._whole = b""
            raise self._changed(self.size, self.size)
        return parts

    def _with_ends(self, ranges: Sequence[Range]) -> list[bytes]:
        ends, found = _end_ranges(self.size, _REMOTE_END), dict[Range, bytes]()

        def attempt() -> None:
            for each in ends:
                found.pop(each, None)
            try:
                self._gather([*ranges, *ends], found)
            except Exception as error:
                if remote.may_be_resized(error):
                    self._require_size()
                raise

        try:
            retried(attempt, self._file.url, self._file.options)
        except ForbiddenFileError:
            # Credentials that were renewed in fsspec's configuration make another file system.
            renewed = remote.Connection(*located(self._file.url, self._file.options))
            if renewed.system is self._connection.system:
                raise
            self._connection = renewed
            retried(attempt, self._file.url, self._file.options)
        return [found[each] for each in (*ranges, *ends)]

    def _require_size(self) -> None:
        size = None
        with suppress(Exception):  # the error that led here is the one to tell
            size = self._connection.size_and_validators()[0]
        if size is not None and size != self.size:
            raise self._changed(self.size, size)

    def _gather(self, ranges: Sequence[Range], found: dict[Range, bytes]) -> None:
        """Adds the ranges that are not yet found. What came before an error stays, for the next attempt."""
        asked, errors = [each for each in dict.fromkeys(ranges) if each not in found], list[Exception]()
        parts = [] if self._whole or not self.size else self._connection.ranges(asked)
        for (start, stop), part in zip(asked, parts, strict=False):
            if isinstance(part, Exception):
                errors.append(part)
            elif len(part) == stop - start:
                found[start, stop] = part
            elif len(part) == self.size:  # a plain web server ignores ranges
                self._whole = part
            else:
                errors.append(OSError(f"{len(part):,} bytes came where {stop - start:,} were asked for"))
        if self._whole or not self.size:
            found.update({(start, stop): self._whole[start:stop] for start, stop in asked})
        elif errors:
            raise errors[0]
