// The GPU's share of reading, apart from LZMA. Unless a kernel says otherwise, 256 threads take one block or frame.

// A block of 64 threads takes one frame. The sequences' part has a warp to itself, so that it runs beside the others.
extern "C" __global__ __launch_bounds__(64) void vet_zstd(const u8* const* starts, const i64* lengths, const i64* sizes, i32* unsound) {
  __shared__ zstd::Room room;
  if (threadIdx.x >= zstd::SEQUENCES && threadIdx.x != 32) return;
  const int part = min(threadIdx.x, u32(zstd::SEQUENCES));
  if (!zstd::is_sound(starts[blockIdx.x], lengths[blockIdx.x], sizes[blockIdx.x], part, room)) *unsound = 1;
}

// nvCOMP's deflate wants input that starts at a multiple of four, and ROOT's frames start anywhere.
extern "C" __global__ void align_frames(const u8** starts, const i64* sizes, u8* const* aligned) {
  const u8* const from = starts[blockIdx.x];
  for (i64 k = threadIdx.x; k < sizes[blockIdx.x]; k += 256) aligned[blockIdx.x][k] = from[k];
  __syncthreads();
  starts[blockIdx.x] = aligned[blockIdx.x];
}

// What nvCOMP says of each frame, and zlib's Adler-32, which it does not look at.
extern "C" __global__ void check_frames(Block* blocks, const Frame* frames, const i64* sizes, const i32* statuses) {
  const Frame f = frames[blockIdx.x];
  if (statuses[blockIdx.x] || sizes[blockIdx.x] != f.size) blocks[f.block].status = BAD_STREAM;
  if (f.codec != ZLIB) return;
  __shared__ i64 sums[2];
  if (threadIdx.x == 0) sums[0] = 1, sums[1] = f.size;
  __syncthreads();
  const u8* const raw = (const u8*)blocks[f.block].raw + f.into;
  u64 plain = 0, weighted = 0;
  for (i64 k = threadIdx.x; k < f.size; k += 256) plain += raw[k], weighted += raw[k] * (f.size - k);
  Threads().add(sums[0], plain), Threads().add(sums[1], weighted);
  __syncthreads();
  if (threadIdx.x == 0 && (sums[1] % 65521 << 16 | sums[0] % 65521) != f.checksum) blocks[f.block].status = BAD_CHECKSUM;
}

// Either the blocks that have counts, or the others.
extern "C" __global__ __launch_bounds__(256) void decode_blocks(Block* blocks, u8* arena, bool with_counts) {
  Block& b = blocks[blockIdx.x];
  if (!__syncthreads_or(b.status || bool(b.count_width) != with_counts)) decode(b, (const u8*)b.raw, arena, Threads());
}
