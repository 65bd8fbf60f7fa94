// Threads that work on one row together: a block, or for a giant row the whole grid.
constexpr int TEAM_BLOCK = 256;

struct Range { i64 start, stop; };
template <class T> union Word { T value; u64 bits; };

template <bool whole_grid> struct Team {
  const i64 rank = threadIdx.x + (whole_grid ? i64(blockIdx.x) * TEAM_BLOCK : 0);
  const i64 size = whole_grid ? i64(gridDim.x) * TEAM_BLOCK : TEAM_BLOCK;
  u64* const shared;          // a word for each warp of the block
  volatile u64* const board;  // a word for each block of the grid
  u64* const barrier;
  u64 arrivals = 0;

  FN Team(u64* shared, u64* board, u64* barrier) : shared(shared), board(board), barrier(barrier) {}

  FN void sync() {
    __syncthreads();
    if (!whole_grid) return;
    arrivals += gridDim.x;
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(barrier, 1ull);
      while (*(volatile u64*)barrier < arrivals) {}
      __threadfence();
    }
    __syncthreads();
  }

  template <class T> static FN u64 pack(T value) { Word<T> word; word.bits = 0; word.value = value; return word.bits; }
  template <class T> static FN T unpack(u64 bits) { Word<T> word; word.bits = bits; return word.value; }

  // Threads from `count` up take no part. Every thread gets the same bits.
  template <class T, class Fold> FN T reduce_block(Fold fold, T value, int count = TEAM_BLOCK) {
    for (int step = 16; step; step >>= 1) {
      const T other = unpack<T>(__shfl_down_sync(~0u, pack(value), step));
      if (threadIdx.x + step < count) value = fold(value, other);
    }
    __syncthreads();
    if (threadIdx.x % 32 == 0) shared[threadIdx.x / 32] = pack(value);
    __syncthreads();
    value = unpack<T>(shared[0]);
    for (int warp = 1; warp * 32 < count; ++warp) value = fold(value, unpack<T>(shared[warp]));
    return value;
  }

  template <class T, class Fold> FN T reduce(Fold fold, T value) {
    value = reduce_block(fold, value);
    if (!whole_grid) return value;
    if (threadIdx.x == 0) board[blockIdx.x] = pack(value);
    sync();
    if (threadIdx.x < gridDim.x) value = unpack<T>(board[threadIdx.x]);
    for (unsigned block = threadIdx.x + TEAM_BLOCK; block < gridDim.x; block += TEAM_BLOCK) value = fold(value, unpack<T>(board[block]));
    value = reduce_block(fold, value, min(int(gridDim.x), TEAM_BLOCK));
    sync();
    return value;
  }

  // The sum of `value` over the threads of lower rank.
  FN i64 scan(i64 value, i64& total) {
    i64 running = value;
    for (int step = 1; step < 32; step <<= 1) {
      const i64 other = __shfl_up_sync(~0u, running, step);
      if (threadIdx.x % 32 >= step) running += other;
    }
    __syncthreads();
    if (threadIdx.x % 32 == 31) shared[threadIdx.x / 32] = running;
    __syncthreads();
    i64 before = running - value;
    total = 0;
    for (int warp = 0; warp < TEAM_BLOCK / 32; ++warp) total += shared[warp], before += warp < threadIdx.x / 32 ? shared[warp] : 0;
    if (!whole_grid) return before;
    if (threadIdx.x == 0) board[blockIdx.x] = total;
    sync();
    i64 earlier = 0, all = 0;
    for (unsigned block = threadIdx.x; block < gridDim.x; block += TEAM_BLOCK) all += board[block], earlier += block < blockIdx.x ? board[block] : 0;
    total = reduce_block(fold::add(), all);
    before += reduce_block(fold::add(), earlier);
    sync();
    return before;
  }

  FN Range share(i64 start, i64 stop) const {
    const i64 each = (max(stop - start, 0ll) + size - 1) / size;
    return {start + rank * each, min(start + (rank + 1) * each, stop)};
  }
};

#define TEAM_TABLE(T, name, n) T* const name = (T*)team.reduce(fold::add(), team.rank ? 0 : u64(SCRATCH(T, (n) + 1))); if (!name) return

// A bitonic network in which every exchange moves the lesser item down, so any length works.
template <class Team> FN void argsort(const u64* keys, i64* order, i64 n, Team& team) {
  for (i64 k = team.rank; k < n; k += team.size) order[k] = k;
  team.sync();
  for (i64 width = 2; width < 2 * n; width *= 2)
    for (i64 gap = width / 2; gap; gap /= 2) {
      for (i64 k = team.rank; k < n; k += team.size) {
        const i64 other = k ^ (gap == width / 2 ? width - 1 : gap);
        if (other <= k || other >= n) continue;
        const i64 a = order[k], b = order[other];
        if (precedes(keys, b, a)) order[k] = b, order[other] = a;
      }
      team.sync();
    }
}

template <class Team> FN void run_row(const State& s, const i64 row, Team& team);

extern "C" __global__ __launch_bounds__(TEAM_BLOCK) void run_blocks(const State* state, i64 count) {
  __shared__ u64 shared[TEAM_BLOCK / 32];
  Team<false> team(shared, nullptr, nullptr);
  for (i64 k = blockIdx.x; k < count; k += gridDim.x) run_row(*state, state->context.deferred[k], team);
}

// Launched cooperatively, so that all blocks run at once and can wait for each other.
extern "C" __global__ __launch_bounds__(TEAM_BLOCK) void run_grid(const State* state, i64 count, u64* board) {
  __shared__ u64 shared[TEAM_BLOCK / 32];
  Team<true> team(shared, board, &state->context.status->barrier);
  for (i64 k = 0; k < count; ++k) run_row(*state, state->context.deferred[state->context.deferred_size + k], team);
}
