// The host's share of reading: it fetches ranges of files, checks the blocks' headers, and decodes. native.py calls it.
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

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
  i64 at = b.at, into = 0;
  for (const i64 end = at + b.packed; into < b.size;) {
    if (end - at < 9) return BAD_FRAME;
    const u8* const p = staged + at;
    const auto is = [=](const char* name) { return p[0] == name[0] && p[1] == name[1]; };
    if (is("CS")) return IRREGULAR;  // the codec of ROOT's first years
    Frame f{0, -1, at + 9};
    for (const auto& codec : CODECS)
      if (is(codec.tag)) f.codec = &codec - CODECS;
    f.packed = p[3] | p[4] << 8 | p[5] << 16, f.into = into, f.size = p[6] | p[7] << 8 | p[8] << 16;
    if (f.codec < 0 || f.packed < 8 || f.packed > end - f.at) return BAD_FRAME;
    if (!f.size || f.size > b.size - into || f.size > f.packed * CODECS[f.codec].most_expansion) return BAD_SIZE;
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
i64 check(Block& b, const u8* staged, const Libraries& c) {
  if (b.encoding <= BASKET_OF_LISTS) {
    if (const i64 status = read_key(b, staged + b.at)) return status;
  } else {
    const u8* const page = staged + b.at;
    b.packed = b.stored - 8 * b.checksummed, b.size = b.encoding == BITS ? (b.entries + 7) / 8 : b.entries * b.width;
    if (b.packed < 0) return BAD_SIZE;
    if (b.checksummed && fetch<u64>(page + b.packed) != (c.XXH3_64bits ? c.XXH3_64bits(page, b.packed) : c.in_python(XXH3, 0, 0, page, b.packed)))
      return BAD_CHECKSUM;
  }
  if (b.packed == b.size) return FINE;
  return each_frame(b, staged, [&](const Frame& f) -> i64 {
    ++b.frames, b.codecs |= 1 << f.codec;
    if (f.codec != LZ4) return FINE;
    const u64 hash = c.XXH64 ? c.XXH64(staged + f.at, f.packed, 0) : c.in_python(XXH64, 0, 0, staged + f.at, f.packed);
    return hash == u64(f.checksum) ? FINE : BAD_CHECKSUM;
  });
}

extern "C" void check_blocks(Block* blocks, i64 count, const u8* staged, const Libraries* codecs, i64 threads) {
  in_parallel(count, threads, [=] { return [=](i64 k) { blocks[k].status = check(blocks[k], staged, *codecs); }; });
}

extern "C" void list_frames(const Block* blocks, i64 count, const u8* staged, Frame* frames) {
  for (i64 k = 0; k < count; ++k)
    if (blocks[k].frames) each_frame(blocks[k], staged, [&](Frame f) -> i64 { return f.block = k, *frames++ = f, FINE; });
}

// A team of one thread.
struct Alone {
  const Libraries& c;
  static constexpr i64 rank() { return 0; }
  static constexpr i64 size() { return 1; }
  static void wait() {}
  static void add(i64& total, u64 value) { total += value; }
  static u64 sum_before(u64) { return 0; }
  static u64 xor_of_all(u64 value) { return value; }

  u32 crc(u32, const u8* bytes, u32 count) const {
    if (c.libdeflate_crc32) return c.libdeflate_crc32(0, bytes, count);
    return c.lzma_crc32 ? c.lzma_crc32(bytes, count, 0) : xz::shared_crc<u32>(bytes, count, *this);
  }
  u64 crc(u64, const u8* bytes, u32 count) const {
    return c.lzma_crc64 ? c.lzma_crc64(bytes, count, 0) : xz::shared_crc<u64>(bytes, count, *this);
  }
};

// What one thread needs to decompress and decode blocks.
struct Decoder {
  const u8* staged;
  u8* arena;
  const Libraries& c;
  u8* scratch;
  i64 room;
  void *zstd, *deflate;

  ~Decoder() {
    free(scratch);
    if (zstd) c.ZSTD_freeDCtx(zstd);
    if (deflate) c.libdeflate_free_decompressor(deflate);
  }

  // With the counts if there are any, and if that fails, in full.
  bool expands_xz(Block& b, const Frame& f, u8* into) {
    const xz::Stream stream = xz::parsed(staged + f.at, f.packed, f.size);
    lzma::LargestModel model;
    const auto gives = [&](u32 stop) {
      return !xz::expand<lzma::CoreCoder>(stream, model, into, stop) && !xz::seal(stream, b, into, f.size, arena, Alone{c});
    };
    if (!stream.chunks) return false;
    if (xz::is_abridged(b, stream) && gives(b.border)) return true;
    b.count_width = 0;
    return gives(f.size);
  }

  bool expands(Block& b, const Frame& f, u8* into) {
    const u8* const from = staged + f.at;
    u64 read = 0, written = 0, size = f.size, most_memory = 1 << 30;
    switch (f.codec) {
      case ZSTD:
        if (!c.ZSTD_createDCtx || !(zstd || (zstd = c.ZSTD_createDCtx()))) break;
        return c.ZSTD_decompressDCtx(zstd, into, f.size, from, f.packed) == f.size;
      case LZ4:
        if (!c.LZ4_decompress_safe) break;
        return c.LZ4_decompress_safe(from, into, f.packed, f.size) == f.size;
      case ZLIB:
        if (c.libdeflate_alloc_decompressor && (deflate || (deflate = c.libdeflate_alloc_decompressor())))
          return !c.libdeflate_zlib_decompress(deflate, from, f.packed, into, f.size, nullptr);
        if (!c.uncompress) break;
        return !c.uncompress(into, &size, from, f.packed) && size == f.size;
      case LZMA:
        if (expands_xz(b, f, into)) return true;
        if (!c.lzma_stream_buffer_decode) break;
        return !c.lzma_stream_buffer_decode(&most_memory, 0, nullptr, from, &read, f.packed, into, &written, f.size) &&
               written == f.size;
    }
    return c.in_python(f.codec, into, f.size, from, f.packed) == f.size;
  }

  void expand(Block& b, u8* raw) {
    b.status = each_frame(b, staged, [&](const Frame& f) -> i64 { return expands(b, f, raw + f.into) ? FINE : BAD_STREAM; });
  }

  void expand_and_decode(Block& b) {
    if (b.frames && b.size > room) free(scratch), scratch = (u8*)malloc(b.size + b.size / 4), room = scratch ? b.size + b.size / 4 : 0;
    if (b.frames && !scratch) b.status = -ENOMEM;
    else if (b.frames) expand(b, scratch);
    if (!b.status) decode(b, b.frames ? scratch : staged + b.at, arena, Alone{c});
  }
};

// These two take the blocks that `chosen` numbers, in that order.
extern "C" void decode_blocks(Block* blocks, const i64* chosen, i64 count, const u8* staged, u8* arena, const Libraries* c, i64 threads) {
  in_parallel(count, threads, [=] {
    return [=, decoder = Decoder{staged, arena, *c}](i64 k) mutable { decoder.expand_and_decode(blocks[chosen[k]]); };
  });
}

// The host's share of a GPU's work. Each block goes to its place in `raw`, and none has a `count_width`.
extern "C" void expand_blocks(Block* blocks, const i64* chosen, i64 count, const u8* staged, u8* raw, const i64* places, const Libraries* c, i64 threads) {
  in_parallel(count, threads, [=] {
    return [=, decoder = Decoder{staged, nullptr, *c}](i64 k) mutable { decoder.expand(blocks[chosen[k]], raw + places[chosen[k]]); };
  });
}
