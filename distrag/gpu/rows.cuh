// The driver for rows with short lists, where threads gain by working together: a block keeps small outputs in
// shared memory, and a warp evens out its rows' work. cuda.compute's unary_transform has no way to do either.
#if ACCUMULATES
extern __shared__ u64 shared_cells[];

template <class T, class Fold> FN void accumulate_shared(Fold fold, const Cells<T>& cells, i64 index, T value) {
  update_shared(fold, (T*)shared_cells + cells.place + (u32(index) << cells.lanes) + (threadIdx.x & (1u << cells.lanes) - 1), value);
}

struct Open {
  template <class T, class Fold> FN void operator()(Fold, const Cells<T>& cells, T empty) const {
    if (cells.place < 0) return;
    for (u32 k = threadIdx.x; k < u32(cells.size) << cells.lanes; k += blockDim.x) ((T*)shared_cells)[cells.place + k] = empty;
  }
};

struct Close {
  template <class T, class Fold> FN void operator()(Fold fold, const Cells<T>& cells, T empty) const {
    if (cells.place < 0) return;
    const u32 mask = (1u << cells.lanes) - 1;
    for (u32 k = threadIdx.x; k < cells.size; k += blockDim.x) {
      T value = empty;
      for (u32 lane = 0; lane <= mask; ++lane) value = fold(value, ((T*)shared_cells)[cells.place + (k << cells.lanes) + (lane + k & mask)]);
      if (value != empty) update(fold, cells.data + k, value);
    }
  }
};
#endif

FN void visit(const State& s, i64 row) {
  if (!defers(s.context, row, longest_list(s, row))) run_row(s, row);
}

FN u32 running_total(u32 value) {
  for (int step = 1; step < 32; step <<= 1) {
    const u32 other = __shfl_up_sync(~0u, value, step);
    if (threadIdx.x % 32 >= step) value += other;
  }
  return value;
}

#if BY_ITEMS
// No loop of the row needs another's results. So each list item gets a thread, and neighbours read neighbours.
// The row's own thread does what lies outside the loops.
template <bool is_item> struct Part {
  u32 rank, size;
  static constexpr bool loops = is_item;
  FN bool leads() const { return !is_item; }
};
template <class Team> FN void run_row(const State& s, const i64 row, Team& team);

FN void visit_rows(const State& s, i64 thread) {
  const int lane = threadIdx.x % 32;
  for (i64 first = s.context.begin + thread - lane; first < s.context.end; first += s.context.threads) {
    u32 size = 0;
    if (first + lane < s.context.end) {
      const i64 longest = longest_list(s, first + lane);
      Part<false> head{};
      if (!defers(s.context, first + lane, longest)) size = max(min(longest, 1ll << 20), 1ll), run_row(s, first + lane, head);
    }
    const u32 end = running_total(size), total = __shfl_sync(~0u, end, 31);
    for (u32 item = lane; item - lane < total; item += 32) {
      int owner = 0;
      for (int step = 16; step; step >>= 1) owner += __shfl_sync(~0u, end, owner + step - 1) <= item ? step : 0;
      const u32 count = __shfl_sync(~0u, size, owner), start = __shfl_sync(~0u, end, owner) - count;
      Part<true> team{item - start, count};
      if (item < total) run_row(s, first + owner, team);
    }
  }
}
#elif SORTED_ROWS
// With nested loops a warp waits for its longest row. So it takes many rows at once, and orders them by length.
FN void visit_rows(const State& s, i64 thread) {
  __shared__ u16 orders[BLOCK / 32][SORTED_ROWS];
  __shared__ u32 buckets[BLOCK / 32][32];
  u16* const order = orders[threadIdx.x / 32];
  u32* const bucket = buckets[threadIdx.x / 32];
  const int lane = threadIdx.x % 32, tile = s.context.tile;
  for (i64 first = s.context.begin + thread / 32 * tile; first < s.context.end; first += s.context.threads / 32 * tile) {
    const int count = min(i64(tile), s.context.end - first);
    bucket[lane] = 0;
    __syncwarp();
    for (int k = lane; k < count; k += 32) atomicAdd(bucket + min(longest_list(s, first + k), 31ll), 1);
    __syncwarp();
    bucket[lane] = running_total(bucket[lane]);
    __syncwarp();
    for (int k = lane; k < count; k += 32) order[atomicSub(bucket + min(longest_list(s, first + k), 31ll), 1) - 1] = k;
    __syncwarp();
    for (int batch = 0; batch < count; batch += 32) {
      if (batch + lane < count) visit(s, first + order[batch + lane]);
      __syncwarp();
    }
  }
}
#else
FN void visit_rows(const State& s, i64 thread) {
  for (i64 first = s.context.begin + (thread & ~31ll); first < s.context.end; first += s.context.threads) {
    if (first + threadIdx.x % 32 < s.context.end) visit(s, first + threadIdx.x % 32);
    __syncwarp();
  }
}
#endif

extern "C" __global__ __launch_bounds__(BLOCK, FEWEST_BLOCKS) void run_rows(STATE_PARAMETER) {
  const State& s = STATE;
#if ACCUMULATES
  each_accumulator(s, Open());
  __syncthreads();
#endif
  visit_rows(s, i64(blockIdx.x) * BLOCK + threadIdx.x);
#if ACCUMULATES
  __syncthreads();
  each_accumulator(s, Close());
#endif
}
