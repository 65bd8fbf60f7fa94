"""Every use of the private names of pyarrow, and of Awkward's bridge to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import awkward as ak
import pyarrow as pa
from awkward._connect import pyarrow as bridge


def form_of(schema: Any) -> Any:
    return bridge.form_handle_arrow(schema, pass_empty_field=True)


def attrs_of(schema: Any) -> dict[str, Any] | None:
    return dict(bridge.attrs_from_schema_metadata(schema.metadata) or {}) or None


def read_leaves(file: Any, groups: Sequence[int], leaves: Sequence[int], threads: int) -> Any:
    """By number, since names may hold dots."""
    # Dask sets OMP_NUM_THREADS=1 for its workers, and all loads would then queue for Arrow's one thread.
    if pa.cpu_count() < threads:
        pa.set_cpu_count(threads)
    return file.reader.read_row_groups(groups, column_indices=leaves, use_threads=threads > 1)


def layout_of(table: Any) -> Any:
    return ak.from_arrow(bridge.convert_native_arrow_table_to_awkward(table), highlevel=False)
