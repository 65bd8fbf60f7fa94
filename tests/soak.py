"""Compares any number of random programs with eager Awkward.

python -m tests.soak --programs 10000 --jobs 16 --device gpu
"""

import argparse
import multiprocessing
import os
import random
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

# Programs that share their inputs, and as far as they can their kernels.
BATCH = 20


def run_batch(seed, size=BATCH):
    from tests.helpers.generators.layouts import random_inputs
    from tests.helpers.generators.programs import random_program
    from tests.helpers.generators.verdicts import Verdict, judge

    rng = random.Random(seed)
    inputs, unanswered = random_inputs(rng), Counter()
    try:
        return judge([random_program(rng, inputs, unanswered=unanswered) for _ in range(size)], inputs), unanswered
    except Exception:  # one result that cannot be compared should not end a long run
        return [Verdict(mismatch=traceback.format_exc())], unanswered


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first batch; each further one takes the next")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--reasons", type=int, default=10, help="how many reasons for fallbacks to list")
    options = parser.parse_args()
    os.environ.update(DASK_DISTRAG__DEVICE=options.device, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    sizes = [min(BATCH, options.programs - start) for start in range(0, options.programs, BATCH)]
    seeds = range(options.seed, options.seed + len(sizes))
    started, verdicts, redrawn = time.perf_counter(), [], Counter()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for seed, (batch, unanswered) in zip(seeds, pool.map(run_batch, seeds, sizes), strict=True):
            verdicts += batch
            redrawn += unanswered
            for verdict in batch:
                if verdict.mismatch:
                    print(f"--seed {seed} --programs {BATCH}: {verdict.mismatch}", flush=True)
    faults = Counter(verdict.fault for verdict in verdicts if verdict.fault)
    mismatches = sum(verdict.mismatch is not None for verdict in verdicts)
    print(f"{len(verdicts)} programs on the {options.device} in {time.perf_counter() - started:.0f} s")
    fallbacks = Counter(verdict.fallback.rpartition("<lambda>: ")[2][:110] for verdict in verdicts if verdict.fallback)
    print(f"{1 - fallbacks.total() / len(verdicts):.1%} wholly fused; the commonest reasons for the rest:")
    for reason, count in fallbacks.most_common(options.reasons):
        print(f"  {count:5} {reason}")
    print(f"{faults.total()} give the corrected answer, where eager Awkward has a fault")
    for fault, count in faults.most_common():
        print(f"  {count:5} {fault}")
    print(f"{redrawn.total()} calls were drawn again, because eager Awkward has a fault and there is no correction")
    for fault, count in redrawn.most_common():
        print(f"  {count:5} {fault}")
    print(f"{mismatches} mismatches")
    return 1 if mismatches else 0


if __name__ == "__main__":
    sys.exit(main())
