// The host's share of reading: it fetches ranges of files, checks the blocks' headers, and decodes. native.py calls it.
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

// The system's libraries. What has none goes to `other`, which gives a size or a hash.
struct Codecs {
  i64 (*other)(i64 codec, u8* into, i64 size, const u8* from, i64 packed);
  void* (*zstd_open)();
  void (*zstd_close)(void*);
  size_t (*zstd)(void*, u8*, size_t, const u8*, size_t);
  int (*lz4)(const u8*, u8*, int, int);
  void* (*deflate_open)();
  void (*deflate_close)(void*);
  int (*deflate)(void*, const u8*, size_t, u8*, size_t, size_t*);
  int (*zlib)(u8*, unsigned long*, const u8*, unsigned long);
  int (*lzma)(u64*, u32, void*, const u8*, size_t*, size_t, u8*, size_t*, size_t);
  u64 (*xxh64)(const u8*, size_t, u64);
  u64 (*xxh3)(const u8*, size_t);
};

// Each thread makes one worker, and takes items until none is left.
template <class Make> void in_parallel(i64 count, i64 threads, Make make) {
  struct Shared { Make make; i64 count, next; } shared{make, count, 0};
  void* (*work)(void*) = [](void* given) -> void* {
    Shared& s = *(Shared*)given;
    auto worker = s.make();
    for (i64 k; (k = __atomic_fetch_add(&s.next, 1, __ATOMIC_RELAXED)) < s.count;) worker(k);
    return nullptr;
  };
  pthread_t* const others = (pthread_t*)malloc(threads * sizeof(pthread_t));
  i64 started = 0;
  while (others && started + 1 < threads && started + 1 < count && !pthread_create(others + started, nullptr, work, &shared)) ++started;
  work(&shared);
  while (started) pthread_join(others[--started], nullptr);
  free(others);
}

struct Range { i64 file, start, length, at, done; };

extern "C" void fetch_ranges(Range* ranges, i64 count, u8* staged, i64 threads) {
  in_parallel(count, threads, [=] {
    return [=](i64 k) {
      for (Range& r = ranges[k]; r.done < r.length;) {
        const i64 got = pread(r.file, staged + r.at + r.done, r.length - r.done, r.start + r.done);
        if (got > 0) r.done += got;
        else if (got == 0 || errno != EINTR) break;
      }
    };
  });
}

// Gives each compressed frame of a block to `visit`, which returns a status.
template <class Visit> i64 each_frame(const Block& b, const u8* staged, Visit visit) {
  const i64 most_expansion[] = {1 << 16, 1 << 8, 1 << 11, 1 << 14};
  i64 at = b.at, into = 0;
  for (const i64 end = at + b.packed; into < b.size;) {
    if (end - at < 9) return BAD_FRAME;
    const u8* const p = staged + at;
    const auto is = [=](const char* name) { return p[0] == name[0] && p[1] == name[1]; };
    if (is("CS")) return IRREGULAR;
    Frame f{0, is("ZS") ? ZSTD : is("L4") ? LZ4 : is("ZL") ? ZLIB : is("XZ") ? LZMA : -1, at + 9};
    f.packed = p[3] | p[4] << 8 | p[5] << 16, f.into = into, f.size = p[6] | p[7] << 8 | p[8] << 16;
    if (f.codec < 0 || f.packed < 8 || f.packed > end - f.at) return BAD_FRAME;
    if (!f.size || f.size > b.size - into || f.size > f.packed * most_expansion[f.codec]) return BAD_SIZE;
    at = f.at + f.packed, into += f.size;
    if (f.codec == LZ4) f.checksum = big_endian<u64>(p + 9), f.at += 8, f.packed -= 8;
    if (f.codec == ZLIB) f.checksum = big_endian<u32>(staged + at - 4);
    if (const i64 status = visit(f)) return status;
  }
  return FINE;
}

i64 read_key(Block& b, const u8* key) {
  if (b.stored < 37 || big_endian<u32>(key) != b.stored) return BAD_HEADER;
  b.size = i32(big_endian<u32>(key + 6)), b.key = big_endian<u16>(key + 14);
  if (b.key < 37 || b.key > b.stored || big_endian<u32>(key + b.key - 9) != b.entries) return BAD_HEADER;
  b.border = i32(big_endian<u32>(key + b.key - 5)) - b.key, b.at += b.key, b.packed = b.stored - b.key;
  if (b.border < 0 || b.border > b.size) return BAD_SIZE;
  if (b.encoding == BASKET) return b.border == b.entries * b.item ? FINE : BAD_SIZE;
  if (b.size == b.border) return IRREGULAR;
  const i64 total = b.border - b.header * b.entries;
  return total < 0 || total % b.item || b.size - b.border < 4 + 4 * b.entries ? BAD_SIZE : FINE;
}

// After this, `at` is where the payload starts, and `size` is known to be what its frames give.
i64 check(Block& b, const u8* staged, const Codecs& c) {
  if (b.encoding <= BASKET_OF_LISTS) {
    if (const i64 status = read_key(b, staged + b.at)) return status;
  } else {
    const u8* const page = staged + b.at;
    b.packed = b.stored - 8 * b.checksummed, b.size = b.encoding == BITS ? (b.entries + 7) / 8 : b.entries * b.width;
    if (b.packed < 0) return BAD_SIZE;
    if (b.checksummed && fetch<u64>(page + b.packed) != (c.xxh3 ? c.xxh3(page, b.packed) : c.other(XXH3, 0, 0, page, b.packed)))
      return BAD_CHECKSUM;
  }
  if (b.packed == b.size) return FINE;
  return each_frame(b, staged, [&](const Frame& f) -> i64 {
    ++b.frames, b.codecs |= 1 << f.codec;
    if (f.codec != LZ4) return FINE;
    const u64 hash = c.xxh64 ? c.xxh64(staged + f.at, f.packed, 0) : c.other(XXH64, 0, 0, staged + f.at, f.packed);
    return hash == u64(f.checksum) ? FINE : BAD_CHECKSUM;
  });
}

extern "C" void check_blocks(Block* blocks, i64 count, const u8* staged, const Codecs* codecs, i64 threads) {
  in_parallel(count, threads, [=] { return [=](i64 k) { blocks[k].status = check(blocks[k], staged, *codecs); }; });
}

extern "C" void list_frames(const Block* blocks, i64 count, const u8* staged, Frame* frames) {
  for (i64 k = 0; k < count; ++k)
    if (blocks[k].frames) each_frame(blocks[k], staged, [&](Frame f) -> i64 { return f.block = k, *frames++ = f, FINE; });
}

struct Alone {
  static constexpr i64 rank() { return 0; }
  static constexpr i64 size() { return 1; }
  static void add(i64& total, u64 value) { total += value; }
  static u64 sum_before(u64) { return 0; }
};

struct Decoder {
  Block* blocks;
  const u8* staged;
  u8* arena;
  const Codecs& c;
  u8* scratch;
  i64 room;
  void *zstd, *deflate;

  ~Decoder() {
    free(scratch);
    if (zstd) c.zstd_close(zstd);
    if (deflate) c.deflate_close(deflate);
  }

  bool expands(const Frame& f) {
    const u8* const from = staged + f.at;
    u8* const into = scratch + f.into;
    if (f.codec == ZSTD && c.zstd && (zstd || (zstd = c.zstd_open()))) return c.zstd(zstd, into, f.size, from, f.packed) == f.size;
    if (f.codec == LZ4 && c.lz4) return c.lz4(from, into, f.packed, f.size) == f.size;
    if (f.codec == ZLIB && c.deflate && (deflate || (deflate = c.deflate_open())))
      return !c.deflate(deflate, from, f.packed, into, f.size, nullptr);
    if (f.codec == ZLIB && c.zlib) {
      unsigned long size = f.size;
      return !c.zlib(into, &size, from, f.packed) && size == f.size;
    }
    if (f.codec == LZMA && c.lzma) {
      u64 most_memory = 1 << 30;
      size_t read = 0, written = 0;
      return !c.lzma(&most_memory, 0, nullptr, from, &read, f.packed, into, &written, f.size) && written == f.size;
    }
    return c.other(f.codec, into, f.size, from, f.packed) == f.size;
  }

  void operator()(i64 k) {
    Block& b = blocks[k];
    if (b.frames && b.size > room) free(scratch), scratch = (u8*)malloc(b.size + b.size / 4), room = scratch ? b.size + b.size / 4 : 0;
    if (b.frames) b.status = !scratch ? -ENOMEM : each_frame(b, staged, [&](const Frame& f) -> i64 { return expands(f) ? FINE : BAD_STREAM; });
    if (!b.status) decode(b, b.frames ? scratch : staged + b.at, arena, Alone());
  }
};

extern "C" void decode_blocks(Block* blocks, i64 count, const u8* staged, u8* arena, const Codecs* codecs, i64 threads) {
  in_parallel(count, threads, [=] { return Decoder{blocks, staged, arena, *codecs}; });
}
