// Reads an xz stream, on either device: its headers, its chunks of LZMA2, and its check.
// It takes what ROOT and uproot write, which is one block with LZMA2 as its only filter. Whatever it refuses, damaged
// or not, goes to liblzma. The format is described in xz-file-format.txt, which comes with XZ Utils.
namespace xz {

enum { NO_CHECK = 0, CRC32 = 1, CRC64 = 4, SHA256 = 10 };

// A CRC is the remainder of a division of polynomials, whose highest bit here stands for x^0.
template <class T> FN T times_x(T r, int bits) {
  constexpr T divisor = sizeof(T) == 4 ? 0xedb88320u : 0xc96c5795d7870f42ull;
  for (int k = 0; k < bits; ++k) r = r & 1 ? r >> 1 ^ divisor : r >> 1;
  return r;
}

template <class T> FN T product(T a, T b) {
  T total = 0;
  ROLLED for (; a; a <<= 1, b = times_x(b, 1)) total ^= a >> (8 * sizeof(T) - 1) ? b : 0;
  return total;
}

template <class T> FN T remainder_after(T r, const u8* bytes, u32 count) {
  ROLLED for (; count; --count) r = times_x<T>(r ^ *bytes++, 8);
  return r;
}

// Each of the team takes a run of the bytes, and multiplies its remainder by x for each bit that follows the run.
template <class T, class Team> FN T shared_crc(const u8* bytes, u32 count, Team team) {
  const u32 share = (count / team.size() + 8) & ~7;
  u32 from = lzma::least(share * team.rank(), count);
  const u32 to = lzma::least(from + share, count);
  T r = team.rank() ? 0 : ~T(0), power = T(1) << (8 * sizeof(T) - 9);
  ROLLED for (; from + 8 <= to; from += 8) {
    const u64 word = fetch<u64>(bytes + from);
    r = times_x<T>(times_x<T>(r ^ u32(word), 32) ^ u32(word >> 32), 32);
  }
  r = remainder_after(r, bytes + from, to - from);
  ROLLED for (u32 after = count - to; after; after >>= 1, power = product(power, power))
    if (after & 1) r = product(r, power);
  return ~T(team.xor_of_all(r));
}

FN u32 turned(u32 x, int bits) { return x >> bits | x << (32 - bits); }

// FIPS 180-4. It is a chain, so one thread takes it.
RARE bool has_sha256(const u8* bytes, u32 count, const u8* digest) {
  static constexpr u32 ROUNDS[64] = {
      0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
      0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
      0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
      0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
      0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
      0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
      0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
      0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};
  u32 hash[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
  for (u32 at = 0, end = (count + 72) & ~63; at < end; at += 64) {
    u32 w[16], v[8];
    ROLLED for (u32 k = 0; k < 64; ++k)
      w[k / 4] = (k % 4 ? w[k / 4] << 8 : 0) | (at + k < count ? bytes[at + k] : at + k == count ? 0x80 : 0);
    if (at + 64 == end) w[15] = 8 * count;  // a frame has under 2^24 bytes
    for (int k = 0; k < 8; ++k) v[k] = hash[k];
    ROLLED for (int k = 0; k < 64; ++k) {
      const u32 early = w[(k + 1) % 16], late = w[(k + 14) % 16];
      if (k >= 16)
        w[k % 16] += (turned(early, 7) ^ turned(early, 18) ^ early >> 3) + w[(k + 9) % 16] +
                     (turned(late, 17) ^ turned(late, 19) ^ late >> 10);
      const u32 first = v[7] + (turned(v[4], 6) ^ turned(v[4], 11) ^ turned(v[4], 25)) + (v[4] & v[5] ^ ~v[4] & v[6]) +
                        ROUNDS[k] + w[k % 16];
      const u32 second = (turned(v[0], 2) ^ turned(v[0], 13) ^ turned(v[0], 22)) + (v[0] & v[1] ^ v[0] & v[2] ^ v[1] & v[2]);
      v[7] = v[6], v[6] = v[5], v[5] = v[4], v[4] = v[3] + first, v[3] = v[2], v[2] = v[1], v[1] = v[0], v[0] = first + second;
    }
    for (int k = 0; k < 8; ++k) hash[k] += v[k];
  }
  bool is_same = true;
  for (int k = 0; k < 8; ++k) is_same &= hash[k] == big_endian<u32>(digest + 4 * k);
  return is_same;
}

// The fields of the block's header or of the index, each of which ends with zeros and a CRC32.
struct Fields {
  const u8* start;
  u32 length, at;

  FN u32 byte() { return at++ < length ? start[at - 1] : 0; }

  // Seven bits in each byte, in no more bytes than it takes. -1 if it is not so, or is too large for a frame.
  FN i32 number() {
    ROLLED for (u32 value = 0, shift = 0; shift < 28; shift += 7) {
      const u32 part = byte();
      value |= (part & 127) << shift;
      if (part < 128) return part || !shift ? value : -1;
    }
    return -1;
  }

  FN bool ends_well() {
    ROLLED while (at < length)
      if (byte()) return false;
    return at == length && ~remainder_after(~0u, start, length) == fetch<u32>(start + length);
  }
};

// The header of one chunk of LZMA2. It reads six bytes, whatever its own length.
struct Chunk {
  u32 control, size, packed, properties;
  const u8* body;

  FN Chunk(const u8* p) : control(p[0]), size((p[1] << 8 | p[2]) + 1), packed(size), properties(p[5]), body(p + 3) {
    if (!is_stored()) size += (control & 31) << 16, packed = (p[3] << 8 | p[4]) + 1, body += 2 + sets_properties();
  }
  FN bool is_stored() const { return control < 0x80; }
  FN bool resets_state() const { return control >= 0xa0; }
  FN bool sets_properties() const { return control >= 0xc0; }
  FN bool resets_dictionary() const { return control >= 0xe0 || control == 1; }
  FN lzma::Context context() const { return {properties % 9, properties / 9 % 5, properties / 45}; }
};

// The bytes up to and with the end mark. 0 unless the chunks are in order, lie in `room` and give `size` bytes.
FN u32 length_of_chunks(const u8* start, u32 room, u32 size) {
  bool has_properties = false;
  ROLLED for (u32 at = 0; at < room;) {
    const Chunk chunk(start + at);
    if (!chunk.control) return size ? 0 : at + 1;
    if (chunk.size > size || (!at && !chunk.resets_dictionary())) return 0;
    has_properties = chunk.sets_properties() || (has_properties && !chunk.resets_dictionary());
    if (chunk.is_stored() ? chunk.control > 2 : !has_properties) return 0;
    if (const lzma::Context c = chunk.context(); chunk.sets_properties() && (c.lc + c.lp > 4 || c.pb > 4)) return 0;
    at = chunk.body - start + chunk.packed, size -= chunk.size;
  }
  return 0;
}

// A stream whose headers are sound, or else `chunks` is null. `reach` is the dictionary's size.
struct Stream {
  const u8 *chunks, *check;
  u32 kind, reach;
  FN bool has_crc() const { return kind == CRC32 || kind == CRC64; }
};

FN Stream parsed(const u8* in, u32 packed, u32 size) {
  if (packed < 48 || packed % 4) return {};
  const u8* const footer = in + packed - 12;
  const u32 kind = in[7], check_bytes = kind == CRC32 ? 4 : kind == CRC64 ? 8 : kind == SHA256 ? 32 : 0;
  if (big_endian<u64>(in) >> 8 != 0xfd377a585a0000 || (kind != NO_CHECK && !check_bytes)) return {};
  if (~remainder_after(~0u, in + 6, 2) != fetch<u32>(in + 8)) return {};
  if (big_endian<u32>(footer + 8) != (kind << 16 | 'Y' << 8 | 'Z')) return {};
  if (~remainder_after(~0u, footer + 4, 6) != fetch<u32>(footer)) return {};

  const i64 header_bytes = 4 * in[12] + 4, index_bytes = 4 * i64(fetch<u32>(footer + 4)) + 4;
  const i64 room = packed - 24 - header_bytes - check_bytes - index_bytes;
  if (room <= 0) return {};
  const u8* const chunks = in + 12 + header_bytes;
  const i32 length = length_of_chunks(chunks, room, size);
  if (!length || room - length > 3) return {};
  ROLLED for (u32 k = length; k < room; ++k)
    if (chunks[k]) return {};

  Fields header{in + 12, u32(header_bytes - 4), 1};
  const u32 flags = header.byte();
  if (flags & 0x3f || (flags & 0x40 && header.number() != length) || (flags & 0x80 && header.number() != size)) return {};
  if (header.number() != 0x21 || header.number() != 1) return {};  // LZMA2, with one byte for the dictionary's size
  const u32 dictionary = header.byte();
  if (dictionary > 40 || !header.ends_well()) return {};

  Fields index{footer - index_bytes, u32(index_bytes - 4), 0};
  if (index.byte() || index.number() != 1 || index.number() != header_bytes + length + check_bytes) return {};
  if (index.number() != size || index.at + 3 < index.length || !index.ends_well()) return {};
  return {chunks, chunks + room, kind, dictionary == 40 ? ~0u : (2 | dictionary & 1) << (dictionary / 2 + 11)};
}

// Gives the first `stop` bytes, and may write any of the stream's others. AGAIN if the model is too small.
template <class Coder, class M> FN i64 expand(const Stream& stream, M& model, u8* out, u32 stop) {
  lzma::Context context{};
  const u8* next = stream.chunks;
  for (u32 at = 0; at < stop;) {
    const Chunk chunk(next);
    if (chunk.resets_dictionary()) out += at, stop -= at, at = 0;
    const u32 end = at + chunk.size;
    if (chunk.is_stored()) {
      Coder::for_each(chunk.size, [&](u32 k) { out[at + k] = chunk.body[k]; });
    } else {
      if (chunk.sets_properties()) context = chunk.context();
      if (context.lc + context.lp > M::context_bits || context.pb > M::place_bits) return AGAIN;
      if (chunk.resets_state()) lzma::reset<Coder>(model, context);
      const lzma::Bounds bounds{chunk.body, chunk.packed, out, at, lzma::least(stop, end), end, stream.reach};
      if (!lzma::decode<Coder>(model, context, bounds)) return BAD_STREAM;
    }
    next = chunk.body + chunk.packed, at = end;
  }
  return FINE;
}

// Whether a basket is decoded only as far as its values. Its table then comes from the counter, and the CRC vouches.
FN bool is_abridged(const Block& b, const Stream& stream) {
  return b.count_width && b.frames == 1 && b.size == b.border + 8 + 4 * b.entries && stream.has_crc();
}

template <class T, class Team> FN bool has_crc(const Stream& stream, const Block& b, const u8* raw, u32 size, Team team) {
  const T stated = fetch<T>(stream.check);
  const bool is_rebuilt = is_abridged(b, stream);
  const T r = ~team.crc(T(), raw, size - 4 * is_rebuilt);
  if (!is_rebuilt) return T(~r) == stated;
  // The table's last word means nothing. ROOT leaves it zero, and uproot puts the values' end there.
  return T(~times_x(r, 32)) == stated || T(~times_x<T>(r ^ swapped(u32(b.key + b.border)), 32)) == stated;
}

// Completes the `size` bytes that `expand` gave, and holds them to the check. Only the team's first gets the verdict.
template <class Team> FN i64 seal(const Stream& stream, const Block& b, u8* raw, u32 size, const u8* arena, Team team) {
  if (is_abridged(b, stream)) rebuild_table(b, raw, arena, team);
  const bool holds = stream.kind == CRC32   ? has_crc<u32>(stream, b, raw, size, team)
                     : stream.kind == CRC64 ? has_crc<u64>(stream, b, raw, size, team)
                                            : stream.kind == NO_CHECK || team.rank() || has_sha256(raw, size, stream.check);
  return holds ? FINE : is_abridged(b, stream) ? AGAIN : BAD_CHECKSUM;
}

}  // namespace xz
