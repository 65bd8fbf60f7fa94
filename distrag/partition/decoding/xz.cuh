// LZMA's kernels. They are a module of their own, so that files of other codecs do not wait for them to compile.
struct Checkers : Threads {
  FN u64 xor_of_all(u64 value) const {
    __shared__ u64 warps[8];
    for (int step = 16; step; step >>= 1) value ^= __shfl_down_sync(~0u, value, step);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    return warps[0] ^ warps[1] ^ warps[2] ^ warps[3] ^ warps[4] ^ warps[5] ^ warps[6] ^ warps[7];
  }

  template <class T> FN T crc(T, const u8* bytes, u32 count) const { return xz::shared_crc<T>(bytes, count, *this); }
};

// A block of one warp takes one frame. `raw` is where the decompressed bytes lie.
template <class Model> FN void expand_xz(Block* blocks, const Frame* frames, const u8* staged, u8* raw) {
  __shared__ Model model;
  const Frame f = frames[blockIdx.x];
  Block& b = blocks[f.block];
  const xz::Stream stream = xz::parsed(staged + f.at, f.packed, f.size);
  u8* const into = raw + (b.raw - i64(raw)) + f.into;  // so the compiler knows that it is global memory
  const u32 stop = xz::is_abridged(b, stream) ? b.border : f.size;
  if (const i64 status = stream.chunks ? xz::expand<lzma::WarpCoder>(stream, model, into, stop) : BAD_STREAM) b.status = status;
}

// Hopper has shared memory for 14 of these, so they need not be sparing with registers.
extern "C" __global__ __launch_bounds__(32, 14) void expand_usual_xz(Block* blocks, const Frame* frames, const u8* staged, u8* raw) {
  expand_xz<lzma::UsualModel>(blocks, frames, staged, raw);
}

extern "C" __global__ __launch_bounds__(32) void expand_any_xz(Block* blocks, const Frame* frames, const u8* staged, u8* raw) {
  expand_xz<lzma::LargestModel>(blocks, frames, staged, raw);
}

// It runs once the counters are decoded.
extern "C" __global__ __launch_bounds__(256) void seal_xz(Block* blocks, const Frame* frames, const u8* staged, const u8* arena) {
  __shared__ xz::Stream stream;
  const Frame f = frames[blockIdx.x];
  Block& b = blocks[f.block];
  if (threadIdx.x == 0) stream = xz::parsed(staged + f.at, f.packed, f.size);
  if (__syncthreads_or(b.status)) return;
  const i64 status = xz::seal(stream, b, (u8*)b.raw + f.into, f.size, arena, Checkers());
  if (status && threadIdx.x == 0) b.status = status;
}
