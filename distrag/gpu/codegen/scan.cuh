// Running totals, in two launches of the same shape. Each warp takes one stretch of the counts.
// `totals` has one more item than `counts`, and starts with zero.
struct Scan { const u64* counts; u64* totals; u64* of_warps; u64* of_blocks; i64 length, stretch; };
constexpr int WARPS = BLOCK / 32;

FN u64 running_total(u64 value) {
  for (int step = 1; step < 32; step <<= 1) {
    const u64 other = __shfl_up_sync(~0u, value, step);
    if (threadIdx.x % 32 >= step) value += other;
  }
  return value;
}

// All threads of a warp call it, and all get the sum.
FN u64 sum_of(const u64* values, i64 begin, i64 end) {
  u64 sum = 0;
  _Pragma("unroll 8") for (i64 k = begin + threadIdx.x % 32; k < end; k += 32) sum += values[k];
  return __shfl_sync(~0u, running_total(sum), 31);
}

extern "C" __global__ void sum_stretches(const Scan s) {
  const i64 first_warp = i64(blockIdx.x) * WARPS, warp = first_warp + threadIdx.x / 32, begin = warp * s.stretch;
  const u64 of_warp = sum_of(s.counts, begin, min(begin + s.stretch, s.length));
  if (threadIdx.x % 32 == 0) s.of_warps[warp] = of_warp;
  __syncthreads();
  const u64 of_block = sum_of(s.of_warps, first_warp, first_warp + WARPS);
  if (threadIdx.x == 0) s.of_blocks[blockIdx.x] = of_block;
}

extern "C" __global__ void scan_stretches(const Scan s) {
  const i64 first_warp = i64(blockIdx.x) * WARPS, warp = first_warp + threadIdx.x / 32;
  const i64 begin = warp * s.stretch, end = min(begin + s.stretch, s.length + 1);
  u64 before = sum_of(s.of_blocks, 0, blockIdx.x);
  before += sum_of(s.of_warps, first_warp, warp);
  for (i64 start = begin; start < end; start += 32 * ITEMS_AT_ONCE) {
    const i64 at = start + threadIdx.x % 32;
    u64 counts[ITEMS_AT_ONCE];
    _Pragma("unroll") for (int k = 0; k < ITEMS_AT_ONCE; ++k) counts[k] = at + 32 * k < s.length ? s.counts[at + 32 * k] : 0;
    _Pragma("unroll") for (int k = 0; k < ITEMS_AT_ONCE; ++k) {
      const u64 total = before + running_total(counts[k]);
      if (at + 32 * k < end) s.totals[at + 32 * k] = total - counts[k];
      before = __shfl_sync(~0u, total, 31);
    }
  }
}
