// The GPU's part of the prelude: outputs, tables, and the ways in which threads share out rows.
#if STATE_IN_MEMORY
#define STATE_PARAMETER const State* const __restrict__ state
#define STATE (*state)
#else
#define STATE_PARAMETER const __grid_constant__ State state
#define STATE state
#endif
#if BY_ITEMS
#define UNROLL _Pragma("unroll 1")
#else
#define UNROLL _Pragma("unroll 4")
#endif

FN u64 raise_to(u64* cell, u64 value) { return atomicMax(cell, value); }
template <class T> FN void update(fold::add, T* cell, T value) {
  if constexpr (is_real<T>) atomicAdd(cell, value); else atomicAdd((u64*)cell, u64(value));
}
template <class T, class Fold> FN void update(Fold fold, T* cell, T value) {
  union Word { T value; u64 bits; } seen, next;
  seen.value = *(volatile T*)cell;
  while (next.value = fold(seen.value, value), next.bits != seen.bits) {
    const u64 found = atomicCAS((u64*)cell, seen.bits, next.bits);
    if (found == seen.bits) break;
    seen.bits = found;
  }
}
template <class T, class Fold> FN void accumulate_shared(Fold fold, const Cells<T>& cells, i64 index, T value);
template <class T, class Fold> FN void accumulate(Fold fold, const Cells<T>& cells, i64 index, T value) {
#if ACCUMULATES
  if (u64(index) < (cells.place < 0 ? 0 : u32(cells.size))) return accumulate_shared(fold, cells, index, value);
#endif
  if (u64(index) < cells.size) update(fold, cells.data + (blockIdx.x & cells.copy_mask) * cells.stride + index, value);
}

// A large kernel calls these, where a small one inlines them: most of its time to compile would go on their copies.
namespace called {
#define CALLED(name) template <class T, class... More> RARE T name(T x, More... more) { return op::name(x, more...); }
CALLED(power) CALLED(log) CALLED(log10) CALLED(exp) CALLED(sin) CALLED(cos) CALLED(tan)
CALLED(sinh) CALLED(cosh) CALLED(tanh) CALLED(arcsinh) CALLED(arctan2)
template <class T, class Fold> RARE void accumulate(Fold fold, const Cells<T>& cells, i64 index, T value) { ::accumulate(fold, cells, index, value); }
}

// A row with a long list is left for a larger team. If the work list is too short, the host tries again.
FN void defer(const Context& context, i64 row, i64 longest) {
  const int giant = longest > context.giant_list;
  const u64 place = atomicAdd(&context.status->long_rows + giant, 1ull);
  if (place < context.deferred_size) context.deferred[giant * context.deferred_size + place] = row;
}

// A warp takes one stretch of a range, `step` neighbours at a time. Stretches are short enough to count in 32 bits.
// Each thread is told its first place, and how many places are left from there.
template <int step = 32, class Visit> FN void each_in_stretch(i64 begin, i64 end, i64 stretch, Visit visit) {
  const i64 warp = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32, first = begin + warp * stretch;
  const i32 lane = threadIdx.x % 32;
  i64 at = first + lane;
  ROLLED for (i32 left = max(min(stretch, end - first), 0ll); left > 0; left -= step, at += step) {
    asm("" : "+l"(at));  // or it is worked out anew each time, to spare a register
    visit(at, left - lane);
  }
}

// With one load at a time from each thread, the memory would idle half the time.
template <class Part, class State> FN void deal(const State& s, i64 begin, i64 end, i64 stretch) {
  each_in_stretch<32 * Part::at_once>(begin, end, stretch, [&](i64 at, i32 left) {
    Part parts[Part::at_once];
    _Pragma("unroll") for (int k = 0; k < Part::at_once; ++k) if (32 * k < left) parts[k].load(s, at + 32 * k);
    _Pragma("unroll") for (int k = 0; k < Part::at_once; ++k) if (32 * k < left) parts[k].run(s, at + 32 * k);
    __syncwarp();
  });
}

// The items of all rows' lists. Rows may turn out untidy, so the range is checked here too.
template <class Item, class State, class T, class... Limits> FN void deal_items(const State& s, const T* offsets, i64 rows, Limits... limits) {
  const i64 begin = offsets[0], end = offsets[rows];
  if (s.context.explain || !(op::within(begin, end, op::minimum(limits, 0x3fffffffll)) & ...)) return;
  deal<Item>(s, begin, end, (u32(end - begin) / (gridDim.x * blockDim.x) + 1) * 32);
}

RARE void* take_scratch(Status* status, char* scratch, u64 size, u64 bytes) {
  bytes = (bytes + 15) & ~15ull;
  const u64 start = atomicAdd(&status->scratch_used, bytes);
  return start + bytes <= size ? scratch + start : nullptr;
}
#define SCRATCH(T, n) (T*)take_scratch(s.context.status, s.context.scratch, s.context.scratch_size, (n) * sizeof(T))

// A table lives in the thread's own memory if it is short, else in the launch's scratch. Where rows are queued, the
// shortest are in shared memory, since the threads' own memories together would crowd the data out of the L2 cache.
// `before` counts the bytes for an item in the earlier slots. An odd `shared_items` spreads threads over the banks.
extern __shared__ u64 shared_cells[];
#if QUEUES
#define SHARED_TABLE(T, n, before) (n) <= s.context.shared_items ? \
  (T*)((char*)shared_cells + s.context.shared_tables + (before * BLOCK + threadIdx.x * u32(sizeof(T))) * s.context.shared_items) :
#else
#define SHARED_TABLE(T, n, before)
#endif
#define TABLE(T, name, n, before, give_up) T name##_local[LOCAL_TABLE_ITEMS]; \
  T* const name = SHARED_TABLE(T, n, before) (n) <= LOCAL_TABLE_ITEMS ? name##_local : SCRATCH(T, n); if (!name) give_up

// Gives the row's longest list to `go_on`, unless the row is untidy or is deferred.
template <class State, class GoOn> FN void admit(const State& s, i64 row, GoOn go_on) {
  const i64 longest = longest_list(s, row);
  if (!is_tidy(s, row)) untidy(s.context.status);
  else if (longest && longest > s.context.long_list) defer(s.context, row, longest);
  else go_on(longest);
}
