"""Finds the data files that a path, a folder or a pattern stands for, locally or behind fsspec."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from dask.utils import natural_sort_key

from distrag.columns.spans import File, public_name, split_query
from distrag.partition import hive, remote
from distrag.partition.formats.opening import HEAD_BYTES, is_data
from distrag.partition.storage import MissingFileError, ReadError, located, retried, storage_of
from distrag.warning import warn

_DATA = r"\.(root|parquet|parq|pq)"
# Grid tools number their files, as in `DAOD.pool.root.1`.
_DATA_NAME = re.compile(rf"{_DATA}(?P<number>\.\d+)?$", re.IGNORECASE)
_RENAMED = re.compile(rf"{_DATA}[^a-z]", re.IGNORECASE)
_LEFTOVER = re.compile(
    r"(~|#|[._-](bak|backup|old|orig|save|swp|tmp|temp|part|partial|filepart|download|crdownload|incomplete|inprogress"
    r"|copying_|crc)(\.?\d+)?)$",
    re.IGNORECASE,
)
_WEB = ("http://", "https://")
_WRITERS_FILES = ("_metadata", "_common_metadata")
_WRITERS_FOLDERS = ("_temporary", "_delta_log", "_spark_metadata", "lost+found")
_BACKUP_FOLDER = re.compile(r"^_?(backups?|bak|trash)$|(~|[._-](bak|backup|orig|old|tmp|part))$", re.IGNORECASE)


def expanded(name: str, options: Mapping[str, Any] | None) -> list[File]:
    """The files that a name stands for, in the order in which people sort them."""
    if _is_remote_file(name):
        return [File(name, options=options)]
    system, path = located(name, options)
    place = _LocalFolders(name, path) if system is None else _RemoteFolders(name, system, path, options)
    found = place.files()
    if place.passed_over:
        names = ", ".join(place.passed_over[:5]) + (", ..." if len(place.passed_over) > 5 else "")
        warn(f"these look like copies, and are read only if they are named: {names}")
    return found


def _is_remote_file(url: str) -> bool:
    """Whether the URL alone tells so. Then a long list of files costs no request here."""
    if not File(url).is_remote:
        return False
    path = split_query(url)[0].partition("::")[0].partition("://")[2].partition("/")[2]
    if url.startswith(_WEB):
        return bool(path) and "*" not in path and not path.endswith("/")
    return not glob.has_magic(path) and bool(_DATA_NAME.search(path))


class _Folders:
    """The search for one name that was given. `path` is that name within its file system."""

    options: Mapping[str, Any] | None = None

    def __init__(self, name: str, path: str) -> None:
        self.name, self.path, self.passed_over = public_name(name), path, list[str]()

    def entries(self, folder: str) -> dict[str, bool]:
        """The names in it, and whether each is a folder."""
        raise NotImplementedError

    def url(self, path: str) -> str:
        raise NotImplementedError

    def is_folder(self, path: str) -> bool:
        raise NotImplementedError

    def is_pattern(self) -> bool:
        return glob.has_magic(self.path)

    def real(self, folder: str) -> str:
        return folder

    def files(self) -> list[File]:
        if self.is_pattern():
            steps = self.path.split("/")
            fixed = self._fixed(steps)
            top = "/".join(steps[:fixed]) or "/" * self.path.startswith("/")
            paths, problem = list(self._matches(top, steps[fixed:], ())), f"no file matches {self.name}"
        elif self.is_folder(self.path):
            top = self.path
            paths, problem = list(self._inside(top, ())), f"the folder {self.name} holds no ROOT or Parquet file"
        else:
            return [File(self.url(self.path), options=self.options)]
        if not paths:
            raise MissingFileError(problem)
        return [
            File(self.url(path), options=self.options, keys=hive.keys_in(path.removeprefix(top).split("/")[:-1]))
            for path in sorted(set(paths), key=lambda path: (natural_sort_key(path), path))
        ]

    def _fixed(self, steps: Sequence[str]) -> int:
        return next(k for k, step in enumerate(steps) if glob.has_magic(step))

    def _matches(self, folder: str, steps: Sequence[str], above: tuple[str, ...]) -> Iterator[str]:
        """As in a shell, a wildcard passes over hidden names. An open end passes over what is not data."""
        if not steps or list(steps) == ["**"]:
            yield from self._inside(folder, ())
            return
        step, *rest = steps
        if step in ("", ".", ".."):
            yield from self._matches(_joined(folder, step) if step == ".." else folder, rest, above)
            return
        try:
            entries = self.entries(folder)
        except MissingFileError:
            return
        if step == "**":
            if self.real(folder) not in above:
                yield from self._matches(folder, rest, ())
                for inner in self._subfolders(folder, entries):
                    yield from self._matches(inner, steps, (*above, self.real(folder)))
            return
        names = [x for x in entries if fnmatch.fnmatchcase(x, step) and (step[0] == "." or x[0] != ".")]
        is_open = step.endswith("*")
        folders = {name: True for name in names if entries[name]}
        for inner in self._subfolders(folder, folders) if is_open else (_joined(folder, name) for name in folders):
            yield from self._matches(inner, rest, ())
        for name in () if rest else names:
            if not entries[name] and (not is_open or self._is_data(folder, name, entries)):
                yield _joined(folder, name)

    def _inside(self, folder: str, above: tuple[str, ...]) -> Iterator[str]:
        if self.real(folder) in above:
            return  # a link to a folder that is being searched
        entries = self.entries(folder)
        for name, is_folder in entries.items():
            if not is_folder and not name.startswith(".") and self._is_data(folder, name, entries):
                yield _joined(folder, name)
        for inner in self._subfolders(folder, entries):
            yield from self._inside(inner, (*above, self.real(folder)))

    def _subfolders(self, folder: str, entries: Mapping[str, bool]) -> Iterator[str]:
        for name, is_folder in entries.items():
            if is_folder and not name.startswith(".") and name not in _WRITERS_FOLDERS:
                if _BACKUP_FOLDER.search(name) and "=" not in name:
                    self.passed_over.append(public_name(self.url(_joined(folder, name))))
                else:
                    yield _joined(folder, name)

    def _is_data(self, folder: str, name: str, beside: Container[str]) -> bool:
        """A file with another name than data has is told by its content."""
        named = _DATA_NAME.search(name)
        if named and not (named["number"] and name.removesuffix(named["number"]) in beside):
            return True
        if name in _WRITERS_FILES or _LEFTOVER.search(name):
            return False
        file = File(self.url(_joined(folder, name)), options=self.options)
        try:
            if not is_data(storage_of(file).read(0, HEAD_BYTES)):
                return False
        except ReadError as error:
            # What cannot be looked at may be data. Opening it names the cause, or skips it.
            return not isinstance(error, MissingFileError)
        if is_copy := _RENAMED.search(name):
            self.passed_over.append(file.name)
        return not is_copy


def _joined(folder: str, name: str) -> str:
    return folder + name if folder.endswith("/") or not folder else f"{folder}/{name}"


class _LocalFolders(_Folders):
    def __init__(self, name: str, path: str) -> None:
        self._base = "" if os.path.isabs(path) else os.getcwd()
        super().__init__(name, os.path.join(self._base, path))

    def entries(self, folder: str) -> dict[str, bool]:
        """A broken link is listed if it has the name of data, and then named as missing."""

        def listed() -> dict[str, bool]:
            with os.scandir(folder) as found:
                return {x.name: x.is_dir() for x in found if x.is_dir() or x.is_file() or _DATA_NAME.search(x.name)}

        return retried(listed, folder)

    def url(self, path: str) -> str:
        """`link/..` is the folder above the link's target, so only the system can shorten it."""
        before, up, after = path.rpartition("/../")
        return os.path.normpath(os.path.join(os.path.realpath(before + up), after.lstrip("/")) if up else path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def is_pattern(self) -> bool:
        return glob.has_magic(self.path.removeprefix(self._base)) and not os.path.lexists(self.path)

    def real(self, folder: str) -> str:
        return os.path.realpath(folder)

    def _fixed(self, steps: Sequence[str]) -> int:
        """A folder may really have brackets in its name."""
        magic = [k for k, step in enumerate(steps) if glob.has_magic(step)]
        return next((k for k in magic if not os.path.isdir("/".join(steps[: k + 1]))), magic[-1])


class _RemoteFolders(_Folders):
    """The query of the URL goes with every request, and every file gets it."""

    def __init__(self, name: str, system: Any, path: str, options: Mapping[str, Any] | None) -> None:
        base, self._query = split_query(name)
        self._chain = base[base.index("::") :] if "::" in base else ""
        self._system, self._given, self.options = system, name, options
        super().__init__(name, path.removesuffix(self._query))

    def entries(self, folder: str) -> dict[str, bool]:
        return retried(lambda: remote.entries(self._system, folder, self._query), self.url(folder), self.options)

    def url(self, path: str) -> str:
        return self._given if path == self.path else self._system.unstrip_protocol(path) + self._chain + self._query

    def is_folder(self, path: str) -> bool:
        if self._given.startswith(_WEB):
            return True
        try:
            found = retried(lambda: self._system.info(path + self._query), self._given, self.options)
        except ReadError:
            return False  # opening it as a file names the cause, or skips it
        return bool(found["type"] == "directory")
