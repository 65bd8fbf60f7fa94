"""Ragged waveforms become an image of channels and time, which a five-point stencil smooths.

python examples/stencil.py                              # NumPy
DASK_ARRAY__BACKEND=cupy python examples/stencil.py     # CuPy
"""

import awkward as ak
import dask_awkward as dak
import numpy as np

import distrag

distrag.enable(fallback="raise")
rng = np.random.default_rng(0)
lengths = rng.integers(20, 80, 4000)
waveforms = dak.from_awkward(ak.unflatten(rng.exponential(10, lengths.sum()), lengths), 4)

# One kernel takes off the pedestal, drops the noise and gives each channel 64 samples.
signal = ak.where(waveforms > 5, waveforms - 5, 0)
image = ak.fill_none(ak.pad_none(signal, 64, clip=True), 0).to_dask_array().to_backend()


def smoothed(block):
    return (block + sum(np.roll(block, step, axis) for step in (-1, 1) for axis in (0, 1))) / 5


for _ in range(3):
    image = image.map_overlap(smoothed, depth={0: 1, 1: 0}, boundary="periodic", meta=image)

bright, peak = distrag.compute((image > 10).sum(), image.max())
print(f"{image.shape[0]} x {image.shape[1]} samples: {int(bright)} are above 10, and the peak is {float(peak):.4f}")
