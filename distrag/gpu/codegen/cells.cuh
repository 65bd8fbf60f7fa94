// Sets up and merges the copies of accumulating outputs. A cell is one 64-bit word.
extern "C" __global__ void fill_cells(u64* copies, i64 cells, i64 stride, u64 word) {
  for (i64 k = blockIdx.x * i64(blockDim.x) + threadIdx.x; k < cells; k += i64(gridDim.x) * blockDim.x) copies[blockIdx.y * stride + k] = word;
}

// A warp merges one cell. There are at least 32 copies.
template <class T, class Fold> FN void merge(T* merged, const T* copies, i64 cells, i64 stride, int count) {
  const i64 cell = (blockIdx.x * i64(blockDim.x) + threadIdx.x) / 32;
  if (cell >= cells) return;
  T value = copies[threadIdx.x % 32 * stride + cell];
  for (int copy = threadIdx.x % 32 + 32; copy < count; copy += 32) value = Fold()(value, copies[copy * stride + cell]);
  for (int step = 16; step; step >>= 1) value = Fold()(value, __shfl_down_sync(~0u, value, step));
  if (threadIdx.x % 32 == 0) merged[cell] = value;
}

#define MERGE(kind, dtype, T) extern "C" __global__ void merge_##kind##_##dtype(T* merged, const T* copies, i64 cells, i64 stride, int count) \
  { merge<T, fold::kind>(merged, copies, cells, stride, count); }
#define MERGES(kind) MERGE(kind, int64, i64) MERGE(kind, uint64, u64) MERGE(kind, float64, f64)
MERGES(add) MERGES(multiply) MERGES(minimum) MERGES(maximum)
