"""From per-event expressions to C++ and a schedule of launches. Knows no Awkward, no Dask and no device."""
