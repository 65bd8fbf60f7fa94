// The driver under cuda.compute's unary_transform: a thread for each row.
//
// An item is not a row but a thread that strides over the rows, and the items fill whole blocks. So the threads
// of a block enter together, and can keep small outputs in shared memory until they are done.
#if ACCUMULATES
__shared__ u64 shared_cells[SHARED_WORDS];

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

#if SORTED_ROWS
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
    u32 end = bucket[lane];
    for (int step = 1; step < 32; step <<= 1) {
      const u32 other = __shfl_up_sync(~0u, end, step);
      if (lane >= step) end += other;
    }
    bucket[lane] = end;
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

// cuda.compute unrolls its call to `run` about tenfold, and linking takes as much longer. So only a small
// kernel is inlined there.
#if STATE_IN_MEMORY
RARE void run_thread(const State& __restrict__ s, i64 thread) {
#elif INLINED
FN void run_thread(const State& s, i64 thread) {
#else
RARE void run_thread(const State s, i64 thread) {
#endif
#if ACCUMULATES
  each_accumulator(s, Open());
  __syncthreads();
#endif
  visit_rows(s, thread);
#if ACCUMULATES
  __syncthreads();
  each_accumulator(s, Close());
  __syncthreads();
#endif
}

extern "C" __device__ void run(void* state, void* item, void*) {
  const i64 thread = *(const i64*)item;
  if (BLOCK % blockDim.x || (u32(thread) & blockDim.x - 1) != threadIdx.x) __trap();  // cuda.compute tiles otherwise
#if STATE_IN_MEMORY
  run_thread(**(const State**)state, thread);
#else
  run_thread(*(const State*)state, thread);
#endif
}
