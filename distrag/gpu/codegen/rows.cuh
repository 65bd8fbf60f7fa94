// The driver for rows with short lists. A block keeps small outputs in shared memory, and a warp evens out its rows' work.
#if ACCUMULATES
// Shared memory adds only 32-bit integers in one step. So sums of integers are kept in halves: all the low ones
// first, which then spread over all the memory's banks.
template <class T, class Fold> constexpr bool in_halves = false;
template <class T> constexpr bool in_halves<T, fold::add> = !is_real<T>;

template <class T, class Fold> FN void accumulate_shared(Fold fold, const Cells<T>& cells, i64 index, T value) {
  const u32 at = (u32(index) << cells.lanes) + (threadIdx.x & (1u << cells.lanes) - 1);
  if constexpr (in_halves<T, Fold>) {
    u32* const half = (u32*)(shared_cells + cells.place) + at;
    const u32 low = u32(value), high = u32(u64(value) >> 32) + (atomicAdd(half, low) + low < low);
    if (high) atomicAdd(half + (u32(cells.size) << cells.lanes), high);
  } else update(fold, (T*)shared_cells + cells.place + at, value);
}

template <class T, class Fold> FN T read_shared(Fold, const Cells<T>& cells, u32 at) {
  const u32* const half = (u32*)(shared_cells + cells.place) + at;
  if constexpr (in_halves<T, Fold>) return T(half[0] | u64(half[u32(cells.size) << cells.lanes]) << 32);
  else return ((T*)shared_cells)[cells.place + at];
}

// These are called for each output. Inlined and unrolled, they would take a tenth of a second each to compile.
struct Open {
  template <class T, class Fold> RARE void operator()(Fold, const Cells<T>& cells, T empty) const {
    if (cells.place < 0) return;
    ROLLED for (u32 k = threadIdx.x; k < u32(cells.size) << cells.lanes; k += blockDim.x) ((T*)shared_cells)[cells.place + k] = empty;
  }
};

struct Close {
  template <class T, class Fold> RARE void operator()(Fold fold, const Cells<T>& cells, T empty) const {
    if (cells.place < 0) return;
    const u32 mask = (1u << cells.lanes) - 1;
    ROLLED for (u32 k = threadIdx.x; k < cells.size; k += blockDim.x) {
      T value = empty;
      for (u32 lane = 0; lane <= mask; ++lane) value = fold(value, read_shared(fold, cells, (k << cells.lanes) + (lane + k & mask)));
      if (value != empty) update(fold, cells.data + k, value);
    }
  }
};
#endif

FN u32 running_total(u32 value) {
  for (int step = 1; step < 32; step <<= 1) {
    const u32 other = __shfl_up_sync(~0u, value, step);
    if (threadIdx.x % 32 >= step) value += other;
  }
  return value;
}

// The first lane whose running total is beyond the item.
FN int owner_of(u32 item, u32 end) {
  int owner = 0;
  for (int step = 16; step; step >>= 1) owner += __shfl_sync(~0u, end, owner + step - 1) <= item ? step : 0;
  return owner;
}

#if IS_FLAT
FN void visit_rows(const State& s) { run_flat(s); }
#elif BY_ITEMS
// No loop of the row needs another's results. So each list item gets a thread, and neighbours read neighbours.
// The row's own thread does what lies outside the loops.
template <bool is_item> struct Part {
  u32 rank, size;
  static constexpr u32 across = 1;
  static constexpr bool loops = is_item;
  FN bool leads() const { return !is_item; }
};
template <class Team> FN void run_row(const State& s, const i64 row, Team& team);

FN void visit_rows(const State& s) {
  const int lane = threadIdx.x % 32;
  each_in_stretch(s.context.begin, s.context.end, s.context.stretch, [&](i64 row, i32 left) {
    u32 size = 0;
    Part<false> head{};
    if (left > 0) admit(s, row, [&](i64 longest) { size = max(longest, 1ll), run_row(s, row, head); });
    const u32 end = running_total(size), total = __shfl_sync(~0u, end, 31);
    for (u32 item = lane; item - lane < total; item += 32) {
      const int owner = owner_of(item, end);
      const u32 count = __shfl_sync(~0u, size, owner), start = __shfl_sync(~0u, end, owner) - count;
      Part<true> team{item - start, count};
      if (item < total) run_row(s, row - lane + owner, team);
    }
  });
}
#elif QUEUES
// With nested loops a warp waits for its longest row. So it queues its rows by length, and runs a queue once that has
// a row for each thread. The rows that are left at the end run from the longest down. Rows that fail the cheap cuts
// have the first queue.
FN void visit_rows(const State& s) {
  __shared__ u16 queues[BLOCK / 32][QUEUES][32];
  __shared__ u32 counts[BLOCK / 32][32];
  constexpr i64 EXACT = QUEUES * 3 / 4;  // longer lengths share queues
  u16 (*const queue)[32] = queues[threadIdx.x / 32];
  u32* const count = counts[threadIdx.x / 32];
  const u32 lane = threadIdx.x % 32;
  const i64 first = s.context.begin + (i64(blockIdx.x) * BLOCK + threadIdx.x) / 32 * s.context.stretch;
  const u32 rows = max(min(s.context.stretch, s.context.end - first), 0ll);
  u32 seen = 0, key = 0, place = 0, drained = 0;
  count[lane] = 0;
  while (true) {
    __syncwarp();
    const u32 waiting = count[lane], full = __ballot_sync(~0u, waiting >= 32);
    u32 chosen = ~0u;
    if (full) {
      const u32 k = lowest_one(full);
      chosen = queue[k][lane];
      __syncwarp();
      if (key == k && place >= 32) queue[k][place -= 32] = seen - 32 + lane;
      if (lane == k) count[k] = waiting - 32;
    } else if (seen < rows) {
      place = 0;
      if (seen + lane < rows) admit(s, first + seen + lane, [&](i64 longest) {
#ifdef HAS_GATE
        longest = is_busy(s, first + seen + lane) ? max(longest, 1ll) : 0;
#endif
        key = min(longest < EXACT ? longest : EXACT + (longest - EXACT) / 4, QUEUES - 1ll);
        if ((place = atomicAdd(count + key, 1)) < 32) queue[key][place] = seen + lane;
      });
      seen += 32;
      continue;
    } else {
      const u32 end = running_total(waiting), total = __shfl_sync(~0u, end, 31), item = total - 1 - drained - lane;
      if (drained >= total) return;
      const int owner = owner_of(item, end);
      const u32 start = __shfl_sync(~0u, end - waiting, owner);
      if (item < total) chosen = queue[owner][item - start];
      drained += 32;
    }
    if (chosen != ~0u) run_row(s, first + chosen);
  }
}
#else
FN void visit_rows(const State& s) {
  each_in_stretch(s.context.begin, s.context.end, s.context.stretch, [&](i64 row, i32 left) {
    if (left > 0) admit(s, row, [&](i64) { run_row(s, row); });
    __syncwarp();
  });
}
#endif

extern "C" __global__ __launch_bounds__(BLOCK, FEWEST_BLOCKS) void run_rows(STATE_PARAMETER) {
  const State& s = STATE;
#if ACCUMULATES
  each_accumulator(s, Open());
  __syncthreads();
#endif
  visit_rows(s);
#if ACCUMULATES
  __syncthreads();
  each_accumulator(s, Close());
#endif
}
