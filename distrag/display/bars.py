"""The progress bar, in a terminal or a notebook."""

from __future__ import annotations

import io
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from typing import Any, NamedTuple

from tqdm import tqdm

# A job that ends sooner shows nothing.
QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.2
_RUNNING = "{desc}, {n}/{total} tasks, {elapsed} so far, {remaining} left"
_DONE = "{desc}, done in {elapsed}"
_STOPPED = "{desc}, stopped at {n}/{total} tasks after {elapsed}"


class Progress(NamedTuple):
    done: int
    tasks: int
    events: int


class _TerminalBar(tqdm):
    frame = "{percentage:3.0f}%|{bar}| "


class _NotebookBar(tqdm):
    """Plain HTML. tqdm's own needs ipywidgets, and is lost when the notebook is saved."""

    frame = ""
    _output: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        text = str(self)
        bar = f'<progress value="{self.n}" max="{self.total}" style="width:16em;vertical-align:middle"></progress>'
        line = f'<div style="font-variant-numeric:tabular-nums">{bar} {escape(text)}</div>'
        bundle = {"text/plain": text, "text/html": line}
        if self._output is None:
            self._output = sys.modules["IPython.display"].display(bundle, raw=True, display_id=True)
        else:
            self._output.update(bundle, raw=True)


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


def _in_terminal() -> bool:
    return all(hasattr(stream, "isatty") and stream.isatty() for stream in (sys.stdout, sys.stderr))


def _rounded(number: float) -> str:
    return f"{number:.0f}" if number < 999.5 else tqdm.format_sizeof(number)


class _Painter(threading.Thread):
    """Draws while the caller waits for the scheduler, so that the clock runs even when no task ends."""

    def __init__(self, progress: Callable[[], Progress], in_notebook: bool) -> None:
        super().__init__(name="distrag progress", daemon=True)
        self.progress, self.in_notebook = progress, in_notebook
        self.started, self.ended, self.succeeded = time.perf_counter(), threading.Event(), False

    def run(self) -> None:
        if self.ended.wait(QUIET_SECONDS):
            return
        with self._new_bar() as bar:
            if bar.disable:  # by TQDM_DISABLE
                return
            bar.start_t -= time.perf_counter() - self.started
            while not self.ended.is_set():
                self._set(bar, _RUNNING)
                bar.refresh()
                self.ended.wait(_REDRAW_SECONDS)
            self._set(bar, _DONE if self.succeeded else _STOPPED)
            if self.succeeded:  # Dask does not run again a task whose result it still holds
                bar.n = bar.total

    def _new_bar(self) -> Any:
        options: dict[str, Any] = {"total": self.progress().tasks, "smoothing": 0, "bar_format": "{desc}"}
        if self.in_notebook:
            return _NotebookBar(file=io.StringIO(), **options)
        # Under a bar of the user's own, it is cleared at the end.
        return _TerminalBar(leave=None, dynamic_ncols=True, **options)

    def _set(self, bar: Any, text: str) -> None:
        done, tasks, events = self.progress()
        bar.n, bar.bar_format = min(done, tasks), bar.frame + text
        bar.desc = f"{_rounded(events)} events, {_rounded(events / (time.perf_counter() - self.started))} events/s"


@contextmanager
def showing(progress: Callable[[], Progress]) -> Iterator[None]:
    """The bar has ended when the block has, so nothing that is printed next runs into it."""
    in_notebook = _in_notebook()
    if not in_notebook and not _in_terminal():
        yield
        return
    painter = _Painter(progress, in_notebook)
    try:
        painter.start()
        yield
        painter.succeeded = True
    finally:
        painter.ended.set()
        if painter.is_alive():
            painter.join()
