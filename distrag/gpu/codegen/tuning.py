"""The numbers that were chosen for a GPU's speed, each with its reason. None changes an answer beyond rounding."""

from typing import NamedTuple

WARP = 32
# Threads in every block. Eight such blocks fill a multiprocessor, and at 32 registers a thread its register file.
BLOCK = 256

# --- Writing a row's code. Sizes count the values and statements that the code evaluates.

# Some thread of a warp nearly always goes on, so a test for `any` or `all` up to this size is made on every item.
LIGHT_LOOP = 32
# A loop's body up to this size takes several items at once, so that their loads overlap.
TINY_LOOP = 8
# With one load at a time from each thread, the memory would idle half the time.
ITEMS_AT_ONCE = 4
# A flat kernel loads ahead into registers. A short kernel has 32, and with more than half for loads it spills.
MOST_EARLY_LOADS = 16
REGISTERS_FOR_LOADS = 16
# Each item that is under way repeats the code, so larger code takes one at a time.
LARGEST_REPEATED = 70
# A kernel of more nodes calls a bulky function that it uses so often, outside its loops. It compiles sooner.
LARGEST_INLINED, FEWEST_CALLS = 700, 4
# An update of a histogram is far more code than it looks, so any kernel with more of them calls it.
MOST_INLINED_UPDATES = 16
# Rows are queued by their first cuts if those take at most this share of a row's code, which costs at least so much.
GATE_SHARE, LEAST_GATED_COST = 8, 1000
# A longer table is in scratch memory, because every thread of the grid pays for its own memory, used or not.
LOCAL_TABLE_ITEMS = 32
# Shared memory for a team's tables, in words for each thread. At 16 kB a block, eight blocks are still resident.
TEAM_TABLE_WORDS = 8

# --- Choosing a driver. A kernel's size counts its arguments too.

# The size of the generator of random numbers, which is inlined but is not made of expressions.
RANDOM_GENERATOR = 55
# So are a model's trees and layers. They need the registers of a large kernel.
VECTORS = 300
# A kernel's parameters may take 4 kB. A larger state is passed in memory.
LARGEST_STATE = 3072
# cuda.compute copies an operator about tenfold when it links: five times this took minutes, against seconds alone.
LARGEST_OPERATOR = 110
# How many queues a warp sorts its rows into, by the depth of the loops. The deeper, the more a length matters.
QUEUES_BY_DEPTH = (0, 0, 16, 32)
# Asking for more resident blocks leaves each thread fewer registers, which only small kernels can spare.
SMALL_KERNEL, BLOCKS_OF_SMALL = 110, 8
MEDIUM_KERNEL, BLOCKS_OF_MEDIUM = 300, 5
LARGE_KERNEL, BLOCKS_OF_LARGE = 600, 4

# --- Shaping a launch.


class Tier(NamedTuple):
    """From this mean length of the lists on, a row gets so many threads, which take on lists up to `longest`."""

    mean: int
    threads: int
    longest: int


# Beyond this one block would outlast all other rows, so the whole grid takes the row.
GIANT_LIST = 1 << 18
# A team's threads read neighbouring items, and should each have a few. A longer list is deferred to a larger team.
TIERS = (Tier(2048, BLOCK, GIANT_LIST), Tier(24, 8, 8192), Tier(0, 1, 1024))
# A block idles while it starts a row and while it combines the result. So many rows keep the GPU busy with a warp for
# each, which takes on lists up to so many times the mean length.
ROWS_FOR_WARPS, MEANS_FOR_A_WARP = 4096, 8
# In nested loops a far shorter list can outlast all other rows. It is deferred if it takes more steps than this, and
# than its thread's share of the launch, were there only so many threads. A team is slower for each step.
FEW_STEPS = 10_000
BUSY_THREADS = 1 << 15
# In deep loops a warp is as quick for each step as a thread, once a row has the greater of these many combinations.
FEW_COMBINATIONS = 250
MANY_COMBINATIONS = 820
# Up to so many rows, each can have a warp at once.
FEW_ROWS = 8192
# From so many deferred rows on, a warp for each fills the GPU. Fewer get a block each.
DEFERRED_ROWS_FOR_WARPS = 1024
# A block pays for setting up and merging its outputs. This many fill a large GPU several times over.
MOST_BLOCKS = 8192
# Each block of a scan adds up the sums of all earlier ones. This many fill a large GPU once.
MOST_SCANNING_BLOCKS = 1024
# A flat kernel's blocks all have the same work, so it needs only so many times the blocks that are resident.
FLAT_WAVES = 2
# The rest of a multiprocessor's shared memory is L1 cache. With half as much of that, ADL's Q6 takes twice as long.
SHARED_PERCENT = 85
# The blocks on a multiprocessor give way, in these steps, until most rows' tables fit in shared memory.
BLOCKS_WITH_TABLES = (4, 3, 2)
# "Most" are tables up to so many times the mean length. In deep loops, the long rows are more of the work.
SHARED_TABLE_MEANS = 3
DEEP_SHARED_TABLE_MEANS = 5

# --- Room for deferred rows and for tables. A launch that runs out is repeated with more.

# These take a few megabytes, and spare nearly all launches the repeat.
FIRST_DEFERRED_ROWS = 1 << 18
FIRST_SCRATCH = 16 << 20
SCRATCH_FOR_AN_ITEM = 32
# Later launches get what the kernel's last one needed for each row, with a margin, as partitions are much alike.
MARGIN = 1.25
# A guess from one odd partition must not take the GPU's memory.
MOST_GUESSED_SCRATCH = 1 << 30

# --- Outputs that accumulate, in words of 8 bytes.

# Outputs may take this much of a block's shared memory. Copies of them stop sooner, as it is taken from the L1 cache.
SHARED_WORDS = 3584
SHARED_COPY_WORDS = 512
# With one copy of a histogram in global memory, atomic adds are 20 to 34 times slower. All should fit the L2 cache.
MOST_COPIES = 1024
COPY_WORDS = 1 << 20
# A copy must be cleared and merged, which few writers do not repay.
WRITERS_FOR_EACH_COPY = 512

# --- Memory.

# The rest of a GPU's memory is for CUDA itself, for kernels' local memory and for the user's own arrays.
DEFAULT_MEMORY_SHARE = 0.8
# One core cannot fill pinned memory as fast as the link drains it, so several each copy parts of this size.
TRANSFER_BYTES = 4 << 20
TRANSFER_THREADS = 8
