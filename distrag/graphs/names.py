"""The words that name tasks on Dask's dashboard, which shows a key up to its first word that is not all letters."""

from __future__ import annotations

import re
from collections.abc import Iterable

from dask.utils import key_split

_MOST_NAMED = 2


def operation_of(layer: str) -> str:
    """The call that made a layer."""
    name = key_split(layer)
    return "histogram" if name.startswith(("histreduce", "hist-on-block", "histogram-fill")) else name


def label_of(results: Iterable[str]) -> str:
    """Tells one pass from another by the layers that it computes, as in "histogram-and-sum"."""
    names = sorted({"-".join(re.findall("[a-zA-Z]+", operation_of(layer))) or "result" for layer in results})
    return "-and-".join(names if len(names) <= _MOST_NAMED else [names[0], "others"])
