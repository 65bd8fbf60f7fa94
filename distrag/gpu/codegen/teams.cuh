// Threads that work on one row together: some lanes of a warp, a block, or for a giant row the whole grid.
// Of a team's `size` threads, `across` neighbours divide an inner loop. The row's tables have `taken` so many words.

struct Range { i64 start, stop; };
template <class T> union Word { T value; u64 bits; };

template <class T> FN u64 pack(T value) { Word<T> word; word.bits = 0; word.value = value; return word.bits; }
template <class T> FN T unpack(u64 bits) { Word<T> word; word.bits = bits; return word.value; }
template <class T> FN T from_lane(u32 mask, T value, int lane, int width) {
  if constexpr (sizeof(T) >= 4) return __shfl_sync(mask, value, lane, width); else return T(__shfl_sync(mask, int(value), lane, width));
}

template <class Team> FN Range share(const Team& team, i64 start, i64 stop) {
  const i64 each = (max(stop - start, 0ll) + team.size - 1) / team.size;
  return {start + team.rank * each, min(start + (team.rank + 1) * each, stop)};
}

template <int width> struct Lanes {
  static constexpr int size = width, across = width < 32 ? 4 : 8;
  const int rank = threadIdx.x % width;
  const u32 mask = ~0u >> (32 - width) << (threadIdx.x % 32 - rank);
  u32 taken = 0;

  static constexpr bool loops = true;
  FN bool leads() const { return rank == 0; }
  FN void sync() { __syncwarp(mask); }

  template <class T, class Fold> FN T reduce(Fold fold, T value) {
    for (int step = width / 2; step; step >>= 1) value = fold(value, from_lane(mask, value, rank ^ step, width));
    return from_lane(mask, value, 0, width);  // the lanes may differ in the sign of a zero
  }

  FN i64 scan(i64 value, i64& total) {
    i64 running = value;
    for (int step = 1; step < width; step <<= 1) {
      const i64 other = __shfl_up_sync(mask, running, step, width);
      if (rank >= step) running += other;
    }
    total = from_lane(mask, running, width - 1, width);
    return running - value;
  }
};

template <bool whole_grid> struct Team {
  const i64 rank = threadIdx.x + (whole_grid ? i64(blockIdx.x) * BLOCK : 0);
  const i64 size = whole_grid ? i64(gridDim.x) * BLOCK : BLOCK;
  u64* const shared;          // a word for each warp of the block
  volatile u64* const board;  // a word for each block of the grid
  u64* const barrier;
  u64 arrivals = 0;
  u32 taken = 0;
  static constexpr int across = 16;

  FN Team(u64* shared, u64* board, u64* barrier) : shared(shared), board(board), barrier(barrier) {}

  static constexpr bool loops = true;
  FN bool leads() const { return rank == 0; }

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

  // Threads from `count` up take no part. Every thread gets the same bits.
  template <class T, class Fold> FN T reduce_block(Fold fold, T value, int count = BLOCK) {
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
    for (unsigned block = threadIdx.x + BLOCK; block < gridDim.x; block += BLOCK) value = fold(value, unpack<T>(board[block]));
    value = reduce_block(fold, value, min(int(gridDim.x), BLOCK));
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
    for (int warp = 0; warp < BLOCK / 32; ++warp) total += shared[warp], before += warp < threadIdx.x / 32 ? shared[warp] : 0;
    if (!whole_grid) return before;
    if (threadIdx.x == 0) board[blockIdx.x] = total;
    sync();
    i64 earlier = 0, all = 0;
    for (unsigned block = threadIdx.x; block < gridDim.x; block += BLOCK) all += board[block], earlier += block < blockIdx.x ? board[block] : 0;
    total = reduce_block(fold::add(), all);
    before += reduce_block(fold::add(), earlier);
    sync();
    return before;
  }
};

// A table lives in the team's part of shared memory while that lasts, and else in the launch's scratch.
template <class Team> FN void* common_table(const State& s, Team& team, u64 words) {
  constexpr u32 ROOM = TEAM_TABLE_WORDS * TEAM;
  __shared__ u64 rooms[TEAM_TABLE_WORDS * BLOCK];
  if (team.taken + words > ROOM) return (void*)team.reduce(fold::add(), team.rank ? 0 : u64(SCRATCH(u64, words)));
  team.taken += words;
  return rooms + (threadIdx.x - team.rank) * TEAM_TABLE_WORDS + team.taken - words;
}
#define TEAM_TABLE(T, name, n) T* const name = (T*)common_table(s, team, u64(n) * sizeof(T) / 8 + 1); if (!name) return

// Each thread finds the best of its own points. Of equal keys the earliest wins, and nothing beats a leading NaN.
template <class Fold, class Key, class Index, int depth> struct Pick {
  struct Point { Index at[depth + 1]; };
  static constexpr Index NOWHERE = ~0ull >> (65 - 8 * sizeof(Index));
  const Key worst;
  Key key = worst;
  Point best = {}, first = {};
  bool found = false, starts_with_nan = false;

  template <class... T> FN void offer(Key value, T... at) {
    if (found && Fold()(key, value) == key) return;
    best = {Index(at)...}, key = value;
    if (is_real<Key> && !found) first = best, starts_with_nan = value != value;
    found = true;
  }

  // Leaves in `best` the earliest of the candidates' points, and tells whether that is this thread's.
  template <class Team> FN bool earliest(Team& team, bool is_candidate, const Point mine) {
    _Pragma("unroll") for (int k = 0; k < depth; ++k) {
      best.at[k] = team.reduce(fold::minimum(), is_candidate ? mine.at[k] : NOWHERE);
      is_candidate &= best.at[k] == mine.at[k];
    }
    return is_candidate;
  }

  // Whether any thread has a point. All then have the same `best`.
  template <class Team> FN bool agree(Team& team) {
    const int state = team.reduce(fold::maximum(), found + starts_with_nan);
    const Point mine = best;
    if (!state) return false;
    if (state > 1 && team.reduce(fold::logical_or(), earliest(team, found, first) && starts_with_nan)) return true;
    const Key winning = team.reduce(Fold(), Fold()(worst, key));
    earliest(team, found && key == winning, mine);
    return true;
  }
};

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

// The teams take every row if `count` is negative, else that many deferred ones. TEAM is their number of threads;
// zero is the whole grid, which is launched cooperatively, so that all blocks run at once and can wait.
extern "C" __global__ __launch_bounds__(BLOCK) void run_teams(STATE_PARAMETER, i64 count, u64* board) {
  const State& s = STATE;
#if TEAM > 0 && TEAM <= 32
  Lanes<TEAM> team;
#else
  __shared__ u64 shared[BLOCK / 32];
  Team<TEAM == 0> team(shared, board, &s.context.status->barrier);
#endif
  const i64 teams = i64(gridDim.x) * BLOCK / team.size, total = count < 0 ? s.context.end - s.context.begin : count;
  for (i64 k = (i64(blockIdx.x) * BLOCK + threadIdx.x) / team.size; k < total; k += teams) {
    const i64 row = count < 0 ? s.context.begin + k : s.context.deferred[(TEAM == 0) * s.context.deferred_size + k];
    if (!is_tidy(s, row)) return untidy(s.context.status);
    const i64 longest = longest_list(s, row);
    if (count >= 0 || longest <= s.context.long_list) run_row(s, row, team);
    else if (team.leads()) defer(s.context, row, longest);
    if (team.taken) team.sync(), team.taken = 0;
  }
}
