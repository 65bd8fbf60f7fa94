"""What fsspec's file systems need: their errors sorted and rid of credentials, and XRootD's client worked around."""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from distrag.columns.spans import public_name, split_query

Range = tuple[int, int]
_VALIDATORS = ("ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified", "created")
# fsspec-xrootd raises OSError for everything, with the protocol's number in the text.
_XROOTD_ERRORS = {
    "[3011]": FileNotFoundError,
    "[3010]": PermissionError,
    "[3030]": PermissionError,
    "Auth failed": PermissionError,
    "[3016]": IsADirectoryError,
}
# The longest piece of a vector read that an XRootD server takes by default.
_XROOTD_PIECE = 2_097_136
_SHORTEST_SECRET = 6


def locate(url: str, options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """The file system, or None for the local one, and the path in it."""
    if "://" not in url:
        return None, os.path.expanduser(url)
    is_xrootd = url.startswith("root://")
    # fsspec-xrootd would answer for a file from an old listing of its folder.
    own = {"use_listings_cache": False} if is_xrootd else {}
    try:
        system, path = fsspec.core.url_to_fs(url, **{**(options or {}), **own})
    except ImportError as error:
        if not is_xrootd:
            raise
        advice = "install distrag with its xrootd extra, or run: pip install fsspec-xrootd xrootd"
        raise ImportError(f"{public_name(url)} needs XRootD's client: {advice}") from error
    return None if type(system) is LocalFileSystem else system, path


def _is_xrootd(system: Any) -> bool:
    return type(system).__module__.startswith("fsspec_xrootd")


def entries(system: Any, folder: str, query: str) -> dict[str, bool]:
    """The names that a remote folder holds now, and whether each is a folder."""
    system.invalidate_cache(folder + query)
    found = {}
    for entry in system.ls(folder + query, detail=True):
        path = entry["name"].replace(query, "")
        name = path.rstrip("/").rpartition("/")[2]
        # A file lists itself, and a web server's index has links that sort it.
        if path.strip("/") != folder.strip("/") and not name.startswith("?"):
            found[name] = entry["type"] == "directory"
    return found


class Connection(NamedTuple):
    """One remote file. Each method makes one attempt, and gives the library's own errors."""

    system: Any
    path: str

    def size_and_validators(self) -> tuple[int | None, tuple[str, ...]]:
        """Validators are what the server says will change with the file."""
        self.system.invalidate_cache(self.path)
        found = self.system.info(self.path)
        if found["type"] == "directory":
            raise IsADirectoryError("it is a folder, so end its URL with a slash")
        return found["size"], tuple(str(found[key]) for key in _VALIDATORS if found.get(key))

    def whole(self) -> bytes:
        return bytes(self.system.cat_file(self.path))

    def ranges(self, ranges: Sequence[Range]) -> list[bytes | Exception]:
        """All are under way at once."""
        return self._from_xrootd(ranges) if _is_xrootd(self.system) else self._cat(self.path, ranges)

    def _cat(self, path: str, ranges: Sequence[Range]) -> list[bytes | Exception]:
        starts, stops = map(list, zip(*ranges, strict=True))
        return list(self.system.cat_ranges([path] * len(ranges), starts, stops))

    def _from_xrootd(self, ranges: Sequence[Range]) -> list[bytes | Exception]:
        # fsspec-xrootd 0.5.5 sends an empty request, which fails, after a full one of 1,024 pieces. So it gets an
        # odd number of them.
        is_even = sum(-(-(stop - start) // _XROOTD_PIECE) for start, stop in ranges) % 2 == 0
        # It also keeps each path open, and while anyone does, a server goes on serving a file that was replaced.
        # A parameter, which servers ignore, makes a path that can be closed without failing other threads' reads.
        path = f"{self.path}{'&' if '?' in self.path else '?'}distrag.open={uuid.uuid4().hex}"
        try:
            return self._cat(path, [*ranges, *[(0, 1)] * is_even])[: len(ranges)]
        finally:
            with suppress(OSError):  # a connection that broke has closed it
                self.system.invalidate_cache(path)


def cause_of(error: BaseException) -> BaseException:
    """fsspec calls an HTTP file missing whatever went wrong, and keeps what did as the cause."""
    cause = error.__cause__
    if isinstance(error, FileNotFoundError) and cause is not None:
        is_network = isinstance(cause, (ConnectionError, TimeoutError)) or type(cause).__module__.startswith("aiohttp")
        return cause if is_network and getattr(cause, "status", None) not in (404, 410) else error
    return next((kind(str(error)) for text, kind in _XROOTD_ERRORS.items() if text in str(error)), error)


def may_pass(cause: BaseException) -> bool:
    if status := getattr(cause, "status", None):
        return bool(status >= 500 or status in (408, 429))
    final = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, ValueError, TypeError)
    return not isinstance(cause, final)


def is_refusal(cause: BaseException) -> bool:
    return isinstance(cause, PermissionError) or getattr(cause, "status", None) in (401, 403)


def may_be_resized(error: BaseException) -> bool:
    """Whether a file of another size than was assumed would give this error."""
    return getattr(error, "status", 416) == 416 and not isinstance(
        cause_of(error), (FileNotFoundError, PermissionError)
    )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)


def scrubbed(text: str, url: str, options: Mapping[str, Any] | None) -> str:
    """A library's or a server's words, without queries, which may be a redirection's, and without what was given."""
    base, query = split_query(url)
    given = [*re.findall(r"=([^&]*)", query), *re.findall(r"://[^/]*:([^/]*)@", base), *_texts(options)]
    words = {word for each in given for form in (each, unquote(each)) for word in (form, *form.split())}
    for word in sorted(words, key=len, reverse=True):
        text = text.replace(word, "...") if len(word) >= _SHORTEST_SECRET else text
    return " ".join(re.sub(r"\?[^\s'\"]+|(?<=://)[^/\s]*@", "", text).split())
