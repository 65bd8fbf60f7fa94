// Tells whether a zstd frame (RFC 8878) is sound, without producing its bytes. nvCOMP must see no other: on damaged
// frames it writes out of bounds, hangs, or gives bytes where libzstd gives an error.
// The work has independent parts: one for each of a block's four streams of literals, and one for its sequences.
// Bytes are read in aligned words, so up to three on either side of the frame must be readable.
namespace zstd {
constexpr int SEQUENCES = 4;
constexpr u32 LARGEST_BLOCK = 1 << 17, LONGEST_CODE = 11;

#ifdef __CUDACC__
#define LOOKUP __constant__ const
FN int highest_bit(u32 x) { return 31 - __clz(x); }
#else
#define LOOKUP const
FN int highest_bit(u32 x) { return 31 - __builtin_clz(x); }
#endif

// For literal lengths, offsets and match lengths: the format's default distributions, and the bits that follow a code.
enum { LITERALS, OFFSET, MATCH };
LOOKUP u8 CODES[] = {36, 32, 53}, DEFAULT_CODES[] = {36, 29, 53}, DEFAULT_LOG[] = {6, 5, 6}, LARGEST_LOG[] = {9, 8, 9};
LOOKUP i16 DEFAULT_COUNTS[3][53] = {
    {4, 3, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 3, 2, 1, 1, 1, 1, 1, -1, -1, -1, -1},
    {1, 1, 1, 1, 1, 1, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1},
    {1, 4, 3, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
     1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1}};
LOOKUP u8 LONG_LITERALS[] = {1, 1, 1, 1, 2, 2, 3, 3, 4, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};
LOOKUP u8 LONG_MATCH[] = {1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};

FN u32 extra_bits(int kind, u32 code) {
  if (kind == OFFSET) return code;
  return kind == LITERALS ? (code < 16 ? 0 : LONG_LITERALS[code - 16]) : code < 32 ? 0 : LONG_MATCH[code - 32];
}

// Read forwards. Past the end there are zeros, and `fits` turns false.
struct Bytes {
  const u8* start;
  i32 size, at;
  FN bool fits() const { return at <= size; }
  FN u64 peek(i32 from, int count) const {
    u64 value = 0;
    for (int k = 0; k < count && from + k < size; ++k) value |= u64(start[from + k]) << 8 * k;
    return value;
  }
  FN u64 take(int count) { return at += count, peek(at - count, count); }
  FN Bytes part(i32 count) { return at += count, Bytes{start + at - count, fits() ? count : -1, 0}; }
  FN Bytes rest() { return part(fits() ? size - at : 0); }
};

// Read backwards from a marker bit. After `fill`, 32 bits can be taken. A sound stream ends with nothing `left`.
struct Bits {
  const u32 *next, *lowest;
  u64 window;
  u32 ahead;
  i32 held, left;
  FN bool open(Bytes bytes) {
    if (bytes.size < 1 || !bytes.start[bytes.size - 1]) return false;
    const u8* const last = bytes.start + bytes.size - 1;
    lowest = (const u32*)(u64(bytes.start) & ~3ull), next = (const u32*)(u64(last) & ~3ull);
    held = 8 * (u64(last) & 3) + highest_bit(*last), left = 8 * (bytes.size - 1) + highest_bit(*last);
    window = u64(*next) << 1 << (63 - held), ahead = next > lowest ? *--next : 0;
    return true;
  }
  FN void fill() {
    if (held <= 32) window |= u64(ahead) << (32 - held), held += 32, ahead = next > lowest ? *--next : 0;
  }
  FN u32 peek(u32 count) const { return window >> 1 >> (63 - count); }
  FN void skip(u32 count) { window <<= count, held -= count, left -= count; }
  FN u32 take(u32 count) {
    const u32 value = peek(count);
    return skip(count), value;
  }
};

// A state of a finite-state entropy table.
struct State { u32 code : 8, extra : 8, bits : 4, base : 12; };

FN void build(State* states, const i16* counts, int codes, int log, int kind) {
  const u32 size = 1 << log;
  u32 top = size, at = 0;
  u16 seen[53];
  for (int code = 0; code < codes; ++code) {
    seen[code] = counts[code] < 0 ? 1 : counts[code];
    if (counts[code] < 0) states[--top].code = code;
  }
  for (int code = 0; code < codes; ++code)
    for (int k = 0; k < counts[code]; ++k) {
      states[at].code = code;
      do at = (at + size / 2 + size / 8 + 3) & (size - 1);
      while (at >= top);
    }
  for (u32 k = 0; k < size; ++k) {
    const u32 code = states[k].code, rank = seen[code]++, bits = log - highest_bit(rank);
    states[k] = {code, extra_bits(kind, code), bits, (rank << bits) - size};
  }
}

// Gives the table's log size, or -1.
FN int read_table(Bytes& from, State* states, int most_codes, int largest_log, int kind) {
  i32 bit = 8 * from.at;
  const auto peek = [&](int count) -> u32 { return from.peek(bit / 8, 3) >> bit % 8 & (1 << count) - 1; };
  const int log = 5 + peek(4);
  if (log > largest_log) return -1;
  bit += 4;
  i16 counts[53] = {};
  int codes = 0;
  for (i32 left = 1 << log; left > 0;) {
    if (codes >= most_codes) return -1;
    const int width = highest_bit(left + 1) + 1;
    const u32 half = 1 << (width - 1), short_ones = 2 * half - 2 - left, full = peek(width);
    const bool is_short = full % half < short_ones;
    const i32 count = i32(is_short ? full % half : full < half ? full : full - short_ones) - 1;
    bit += width - is_short, left -= count < 0 ? 1 : count, counts[codes++] = count;
    for (u32 zeros = 3; !count && zeros == 3 && codes < most_codes; bit += 2) codes += zeros = peek(2);
  }
  from.at = (bit + 7) / 8;
  if (!from.fits()) return -1;
  return build(states, counts, codes, log, kind), log;
}

// Only the lengths of Huffman codes matter here, so weights are counted and their order is dropped.
struct Literals {
  u8 lengths[1 << LONGEST_CODE];
  State states[64];
  bool has_tree;

  FN bool count_weights(Bytes& from, u32* counts) {
    const u32 head = from.take(1);
    if (head >= 128) {
      const Bytes pairs = from.part((head - 126) / 2);
      for (u32 k = 0; k < head - 127; ++k) ++counts[pairs.peek(k / 2, 1) >> (k % 2 ? 0 : 4) & 15];
      return from.fits();
    }
    Bytes coded = from.part(head);
    const int log = read_table(coded, states, LONGEST_CODE + 1, 6, OFFSET);
    Bits bits;
    if (log < 0 || !bits.open(coded.rest())) return false;
    bits.fill();
    u32 state = bits.take(log), other = bits.take(log);
    if (bits.left < 0) return false;
    for (int weights = 2; weights < 256; ++weights) {
      const State s = states[state];
      bits.fill(), ++counts[s.code], state = other, other = s.base + bits.take(s.bits);
      if (bits.left < 0) return ++counts[states[state].code], true;
    }
    return false;
  }

  FN bool read_tree(Bytes& from) {
    u32 counts[16] = {}, total = 0;
    if (!count_weights(from, counts)) return false;
    for (int weight = 1; weight < 16; ++weight) total += counts[weight] << (weight - 1);
    if (!total || total >> LONGEST_CODE) return false;
    const u32 longest = highest_bit(total) + 1, rest = (1 << longest) - total;
    if (rest & (rest - 1)) return false;
    ++counts[highest_bit(rest) + 1];
    for (u32 weight = 1, at = 0; weight <= longest; ++weight)
      for (u32 k = counts[weight] << (weight - 1 + LONGEST_CODE - longest); k; --k) lengths[at++] = longest + 1 - weight;
    return has_tree = counts[1] >= 2;
  }

  FN bool check(Bytes from, bool brings_tree, u32 count, bool has_four, int part) {
    if (brings_tree ? !read_tree(from) : !has_tree) return false;
    if (has_four) {
      const u64 sizes = from.take(6);
      const u32 share = (count + 3) / 4;
      if (count < 6) return false;
      for (int k = 0; k < part; ++k) from.at += sizes >> 16 * k & 0xffff;
      from = part < 3 ? from.part(sizes >> 16 * part & 0xffff) : from.rest();
      count = part < 3 ? share : count - 3 * share;
    } else if (part) {
      return true;
    }
    Bits bits;
    if (!bits.open(from.rest())) return false;
    for (; count; --count) {
      bits.fill(), bits.skip(lengths[bits.peek(LONGEST_CODE)]);
      if (count > 1) --count, bits.skip(lengths[bits.peek(LONGEST_CODE)]);
    }
    return !bits.left;
  }
};

struct Sequences {
  State states[3][512];
  u32 shortest[3][53], recent[3];
  i32 logs[3];

  FN void start() {
    for (int kind = 0; kind < 3; ++kind) {
      logs[kind] = -1, recent[kind] = kind ? 4 * kind : 1;
      u32 value = kind == MATCH ? 3 : kind;
      for (int code = 0; code < CODES[kind]; value += 1u << extra_bits(kind, code++)) shortest[kind][code] = value;
    }
  }

  FN bool read_tables(Bytes& from) {
    const u32 modes = from.take(1);
    for (int kind = 0; kind < 3; ++kind) {
      const u32 mode = modes >> (6 - 2 * kind) & 3;
      if (mode == 0) {
        build(states[kind], DEFAULT_COUNTS[kind], DEFAULT_CODES[kind], logs[kind] = DEFAULT_LOG[kind], kind);
      } else if (mode == 1) {
        const u32 code = from.take(1);
        if (code >= CODES[kind]) return false;
        logs[kind] = 0, states[kind][0] = {code, extra_bits(kind, code), 0, 0};
      } else if (mode == 2) {
        logs[kind] = read_table(from, states[kind], CODES[kind], LARGEST_LOG[kind], kind);
      }
      if (logs[kind] < 0) return false;
    }
    return !(modes & 3);
  }

  // The bytes that the block gives, or -1. A match may reach back over `before` bytes of earlier blocks.
  FN i64 check(Bytes from, u32 literals, u32 before, u32 window) {
    u32 count = from.take(1);
    if (count >= 128) count = count == 255 ? from.take(2) + 0x7f00 : (count - 128 << 8) + from.take(1);
    if (!count) return from.at == from.size ? i64(literals) : -1;
    Bits bits;
    if (!read_tables(from) || !bits.open(from.rest())) return -1;
    bits.fill();
    u32 at_literals = bits.take(logs[LITERALS]), at_offset = bits.take(logs[OFFSET]), at_match = bits.take(logs[MATCH]);
    u32 first = recent[0], second = recent[1], third = recent[2], copied = 0, matched = 0;
    while (true) {
      const State l = states[LITERALS][at_literals], o = states[OFFSET][at_offset], m = states[MATCH][at_match];
      bits.fill();
      const u32 named = (1u << o.code) + bits.take(o.extra);
      bits.fill();
      const u32 match = shortest[MATCH][m.code] + bits.take(m.extra);
      const u32 length = shortest[LITERALS][l.code] + bits.take(l.extra);
      // The three lowest values name recent offsets, and after no literals each names the next one.
      const u32 age = named > 3 ? 4 : named - !!length;
      const u32 offset = age == 0 ? first : age == 1 ? second : age == 2 ? third : age == 3 ? first - 1 : named - 3;
      third = age > 1 ? second : third, second = age ? first : second, first = offset, copied += length;
      if (!offset || offset > before + copied + matched || offset > window) return -1;
      if ((matched += match) > LARGEST_BLOCK || copied > literals) return -1;
      if (!--count) break;
      bits.fill();
      at_literals = l.base + bits.take(l.bits), at_match = m.base + bits.take(m.bits);
      at_offset = o.base + bits.take(o.bits);
    }
    recent[0] = first, recent[1] = second, recent[2] = third;
    return bits.left ? -1 : i64(literals + matched);
  }
};

struct Room {
  Literals literals[SEQUENCES];
  Sequences sequences;
};

// The bytes that a compressed block gives, or -1. Only the sequences' part knows them; the others give 0.
FN i64 check_block(Bytes from, u32 before, u32 window, int part, Room& room) {
  const u64 head = from.peek(0, 5);
  const u32 kind = head & 3, format = head >> 2 & 3;
  u32 literals;
  if (kind < 2) {
    literals = format % 2 ? from.take(format == 1 ? 2 : 3) >> 4 : from.take(1) >> 3;
    from.at += kind ? 1 : literals;
  } else {
    const u32 width = format < 2 ? 10 : 4 * format + 6, mask = (1 << width) - 1;
    literals = head >> 4 & mask, from.at += width / 4 + 1;
    const Bytes coded = from.part(head >> (4 + width) & mask);
    if (!literals || literals > LARGEST_BLOCK) return -1;
    if (part < SEQUENCES && !room.literals[part].check(coded, kind == 2, literals, format, part)) return -1;
  }
  return part < SEQUENCES ? 0 : room.sequences.check(from.rest(), literals, before, window);
}

// Frames with a dictionary or a checksum are refused too. ROOT writes none, and libzstd then has the last word.
FN bool is_sound(const u8* start, i32 packed, u32 size, int part, Room& room) {
  Bytes from{start, packed, 0};
  if (from.take(4) != 0xfd2fb528) return false;
  const u32 flags = from.take(1), sized = flags >> 6, is_one_segment = flags >> 5 & 1;
  u64 window = size;
  if (!is_one_segment) {
    const u32 scale = from.take(1);
    window = (8ull + scale % 8) << (7 + scale / 8);
  }
  if (flags & 31 || window > 1 << 27) return false;
  if ((sized || is_one_segment) && from.take(1 << sized) + (sized == 1 ? 256 : 0) != size) return false;
  if (part < SEQUENCES) room.literals[part].has_tree = false;
  else room.sequences.start();
  const u32 largest = window < LARGEST_BLOCK ? window : LARGEST_BLOCK;
  u32 given = 0;
  for (bool is_last = false; !is_last;) {
    const u32 head = from.take(3), kind = head >> 1 & 3, stated = head >> 3;
    const Bytes content = from.part(kind == 1 ? 1 : stated);
    if (kind == 3 || stated > largest || !from.fits()) return false;
    const i64 bytes = kind < 2 ? stated : check_block(content, given, window, part, room);
    if (bytes < 0 || bytes > largest || (given += bytes) > size) return false;
    is_last = head & 1;
  }
  return from.at == from.size && (part < SEQUENCES || given == size);
}
}  // namespace zstd
