"""Quality control of long sequencing reads, with thousands of bases each. On a GPU, many threads share a read."""

import awkward as ak
import hist
import numpy as np

import distrag

rng = np.random.default_rng(0)
lengths = rng.lognormal(8, 0.7, 1000).astype(int) + 200
bases = rng.choice(np.frombuffer(b"ACGT", np.uint8), lengths.sum(), p=[0.3, 0.2, 0.2, 0.3])
quality = rng.poisson(np.repeat(rng.uniform(8, 25, len(lengths)), lengths)).astype(np.uint8)
reads = ak.unflatten(ak.zip({"base": bases, "quality": quality}), lengths)


@distrag.fuse(fallback="raise")
def summarise(reads):
    reads = reads[:, 50:-50]  # without the adapters
    error_rate = ak.mean(10.0 ** (reads.quality / -10), axis=1)
    good = reads[error_rate < 0.05]
    gc_share = ak.mean((good.base == ord("G")) | (good.base == ord("C")), axis=1)
    return {
        "kept": ak.num(good, axis=0),
        "gc": hist.Hist.new.Reg(50, 0, 1).Int64().fill(gc_share),
        "longest run": ak.max(ak.run_lengths(good.base)),
    }


summary = summarise(reads)
print(f"{summary['kept']} of {len(reads)} reads are kept; the longest run of one base is {summary['longest run']}")
print(f"{summary['gc'][0.36j:0.44j:sum]:.0f} have between 36% and 44% G and C")
