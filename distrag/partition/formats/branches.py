"""What a TTree's record tells, whether distrag's own parser read it or uproot."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import awkward as ak
import numpy as np


class TreeHeader(NamedTuple):
    """`cluster_rows` is 0 unless every cluster has that many."""

    entries: int
    total_bytes: int
    cluster_rows: int
    title: str


class Numbers(NamedTuple):
    """The type of a branch that holds numbers, arrays of them, or lists of either. `header` bytes precede a list."""

    primitive: str
    shape: tuple[int, ...]
    is_list: bool
    header: int

    @property
    def width(self) -> int:
        return np.dtype(self.primitive).itemsize

    @property
    def item(self) -> int:
        return self.width * math.prod(self.shape)


class BranchSummary(NamedTuple):
    """`counter` names the leaf that holds the lengths of its lists. `total_bytes` counts its sub-branches too."""

    numbers: Numbers | None
    counter: str | None
    entries: int
    total_bytes: int
    compression: int
    title: str


@lru_cache(maxsize=1024)
def form_of(numbers: Numbers) -> ak.forms.Form:
    form: ak.forms.Form = ak.forms.NumpyForm(numbers.primitive)
    for size in reversed(numbers.shape):
        form = ak.forms.RegularForm(form, size)
    return ak.forms.ListOffsetForm("i64", form) if numbers.is_list else form
