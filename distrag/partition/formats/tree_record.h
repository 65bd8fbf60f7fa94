// Lists the top-level branches in a TTree's record. tree_record.py calls it, and has the same `Entry`.
// Nothing in the record is trusted. A branch that is not laid out as expected gets no type, and is left to uproot.
#include <stdint.h>
#include <string.h>

typedef uint8_t u8;
typedef int64_t i64;
typedef uint64_t u64;

// `sizes`, `places`, `rows` and `inside` are places in the kept bytes.
struct Entry { i64 entries, total_bytes, compression, is_unsigned, length, baskets, sizes, places, rows, inside, inside_bytes, is_elsewhere; };

struct Text {
  const u8* start = nullptr;
  i64 size = 0;

  bool is(const char* other) const { return size == i64(strlen(other)) && !memcmp(start, other, size); }
};

template <int bytes> i64 big_endian(const u8* p) {
  u64 value = 0;
  memcpy(&value, p, bytes);
  return i64(__builtin_bswap64(value)) >> (64 - 8 * bytes);
}

// Once a read fails, `good` stays false and every later read gives zero.
struct Scanner {
  static constexpr i64 COUNTED = 0x40000000, CLASS = 0x80000000, NEW_CLASS = 0xffffffff, REFERENCED = 1 << 4;
  // ROOT refers to what it has written by its place, counted from `origin` bytes before the record.
  const u8* data;
  i64 size, origin, at;
  bool good = true;

  bool expect(bool condition) { return good &= condition; }
  void go(i64 place) { if (expect(place >= 0 && place <= size)) at = place; }
  Scanner moved(i64 place) const {
    Scanner other = *this;
    return other.go(place), other;
  }
  const u8* take(i64 bytes) { return expect(bytes >= 0 && bytes <= size - at) ? data + (at += bytes) - bytes : nullptr; }
  template <int bytes> i64 number() {
    const u8* const p = take(bytes);
    return p ? big_endian<bytes>(p) : 0;
  }
  i64 word() { return number<4>() & 0xffffffff; }

  Text text() {
    i64 bytes = number<1>() & 255;
    if (bytes == 255) bytes = word();
    const u8* const p = take(bytes);
    return p && expect(!memchr(p, 0, bytes)) ? Text{p, bytes} : Text{};
  }

  // Where the part that starts here ends.
  i64 end_of_part() {
    const i64 bytes = word();
    return expect(bytes >> 30 == 1 && bytes - COUNTED <= size - at) ? at + bytes - COUNTED : at;
  }
  void skip_part() { go(end_of_part()); }
  void leave(i64 end) { expect(at == end); }

  void skip_tobject() { take(6), take(word() & REFERENCED ? 2 : 0); }

  struct Named { Text name, title; };
  Named named() {
    const i64 end = end_of_part();
    take(2), skip_tobject();
    const Named found{text(), text()};
    return leave(end), found;
  }

  struct Array { i64 count, end; };
  Array array() {
    const i64 end = end_of_part();
    take(2), skip_tobject(), text();
    const i64 count = number<4>();
    return take(4), Array{count, end};
  }

  // A class's name stands where it is first used. Later uses refer to that place.
  Text class_name() {
    const i64 tag = word();
    if (tag != NEW_CLASS) {
      Scanner first = moved(tag - CLASS - origin);
      const Text found = first.expect(first.word() == NEW_CLASS) ? first.terminated() : Text{};
      return expect(first.good), found;
    }
    return terminated();
  }
  Text terminated() {
    const u8* const end = good ? (const u8*)memchr(data + at, 0, size - at < 256 ? size - at : 256) : nullptr;
    const i64 bytes = expect(end) ? end - data - at : 0;
    const u8* const p = take(bytes + 1);
    return Text{p, bytes};
  }

  // Passes over a pointer, and gives where its object stands: here, or where it was written before. -1 is null.
  i64 pointer() {
    const i64 start = at, first = word();
    if (first >> 30 != 1) return first ? (expect(first >= origin), first - origin) : -1;
    return go(start), skip_part(), start;
  }
};

struct Leaf { Text type, name, title; i64 length, is_unsigned, counter, element_type; };

bool read_leaf(Scanner s, Leaf& leaf) {
  const i64 end = s.end_of_part();
  leaf.type = s.class_name();
  s.expect(s.end_of_part() == end && s.number<2>() == 1);
  const i64 base_end = s.end_of_part();
  s.expect(s.number<2>() == 2);
  const auto [name, title] = s.named();
  leaf.name = name, leaf.title = title, leaf.length = s.number<4>();
  s.take(9);
  leaf.is_unsigned = s.number<1>() != 0, leaf.counter = s.pointer();
  s.leave(base_end);
  leaf.element_type = leaf.type.is("TLeafElement") ? (s.take(4), s.number<4>()) : 0;
  return s.good;
}

struct Output {
  u8* data;
  i64 room, used;

  u8* reserve(i64 bytes) { return bytes <= room - used ? data + (used += bytes) - bytes : nullptr; }
  bool add(Text text) {
    u8* const p = reserve(text.size + 1);
    if (p && text.size) memcpy(p, text.start, text.size);
    return p && !(p[text.size] = 0);
  }
};

// The record is too large to keep for many files. Of each basket this keeps its size and place, as `Number`s.
template <class Number> struct Lister {
  Output &texts, &kept;
  Text last_rows;
  i64 last_rows_at = 0;

  template <int bytes> i64 keep(Scanner& s, const u8* from, i64 count) {
    const i64 start = kept.used;
    Number* const into = (Number*)kept.reserve(count * sizeof(Number));
    if (!s.expect(into)) return 0;
    u64 bits = 0;
    for (i64 k = 0; k < count; ++k) {
      const i64 value = big_endian<bytes>(from + k * bytes);
      into[k] = value, bits |= value;
    }
    return s.expect(Number(bits) == bits && i64(bits) >= 0), start;
  }

  void keep_baskets(Scanner& s, Entry& entry, i64 written, i64 room) {
    const i64 inside = s.at;
    s.skip_part();
    const i64 inside_end = s.at;
    const auto column = [&](i64 bytes) { return s.expect(s.number<1>()), s.take(room * bytes); };
    const u8 *const sizes = column(4), *const rows = column(8), *const places = column(8);
    if (!s.expect(written >= 0 && written < room)) return;
    i64& count = entry.baskets;
    while (count < written && big_endian<8>(places + 8 * count)) ++count;
    entry.sizes = keep<4>(s, sizes, count), entry.places = keep<8>(s, places, count);
    // Neighbours mostly have their baskets at the same rows.
    if (last_rows.size != 8 * (count + 1) || memcmp(last_rows.start, rows, last_rows.size)) {
      last_rows_at = keep<8>(s, rows, count + 1);
      last_rows = s.good ? Text{rows, 8 * (count + 1)} : Text{};
    }
    entry.rows = last_rows_at;
    if (big_endian<8>(rows + 8 * count) == entry.entries) return;
    entry.inside = kept.used, entry.inside_bytes = inside_end - inside;
    u8* const into = kept.reserve((entry.inside_bytes + 7) / 8 * 8);
    if (s.expect(into)) memcpy(into, s.data + inside, entry.inside_bytes);
  }

  // Reads on from the branch's name. It gives the place of its only leaf.
  i64 read_branch(Scanner& s, i64 version, Entry& entry) {
    s.expect(version >= 10 && version <= 13), s.skip_part();
    entry.compression = s.number<4>(), s.take(8);
    const i64 written = s.number<4>();
    s.take(8);
    if (version >= 13) s.skip_part();
    s.take(4);
    const i64 room = s.number<4>();
    s.take(4), entry.entries = s.number<8>(), s.take(version >= 11 ? 8 : 0);
    entry.total_bytes = s.number<8>(), s.take(8);
    const auto below = s.array();
    s.expect(below.count == 0), s.leave(below.end);
    const auto leaves = s.array();
    const i64 leaf = s.pointer();
    s.expect(leaves.count == 1), s.leave(leaves.end);
    keep_baskets(s, entry, written, room);
    entry.is_elsewhere = s.text().size != 0;  // the name of another file that holds its baskets
    return leaf;
  }

  // The name of the class that a TBranchElement holds, if it holds a whole object.
  static Text read_element(Scanner& s, i64 version, const Leaf& leaf) {
    const Text type = s.text();
    s.text(), s.text(), s.take(version == 10 ? 6 : 8);
    const i64 member = s.number<4>(), role = s.number<4>();
    s.expect(version >= 8 && version <= 10 && member < 0 && role == 0);
    s.expect(leaf.type.is("TLeafElement") && leaf.element_type <= 0 && leaf.counter < 0);
    return type;
  }

  // Adds five texts: the branch's name, its type, its leaf's title, its counter's name and its own title.
  bool add_branch(Scanner s, Entry& entry) {
    const Text kind = s.class_name();
    const bool is_element = kind.is("TBranchElement");
    const bool is_derived = !kind.is("TBranch") && !kind.is("TBranchClones");
    const i64 own_version = is_derived ? (s.end_of_part(), s.number<2>()) : 0;
    const i64 end = s.end_of_part(), version = s.number<2>();
    const auto [name, title] = s.named();
    if (!s.good) return false;
    Leaf leaf{}, counter{};
    s.expect(is_element || kind.is("TBranch"));
    const i64 place = read_branch(s, version, entry);
    s.leave(end);
    s.expect(read_leaf(s.moved(place), leaf) && (leaf.counter < 0 || read_leaf(s.moved(leaf.counter), counter)));
    entry.is_unsigned = leaf.is_unsigned, entry.length = leaf.length;
    const Text type = is_element ? read_element(s, own_version, leaf) : leaf.type;
    s.expect(leaf.counter < 0 || counter.name.size);
    return texts.add(name) && texts.add(s.good ? type : Text{}) && texts.add(leaf.title) &&
           texts.add(counter.name) && texts.add(title);
  }

  bool add_branches(Scanner s, Entry* entries, i64 count) {
    for (i64 k = 0; k < count; ++k) {
      const i64 end = s.end_of_part();
      if (!add_branch(s, entries[k])) return false;
      s.go(end);
    }
    return s.good;
  }
};

// `used` gets the bytes of `texts` and of `kept`. Gives 0 if the branches cannot even be told apart.
extern "C" int list_branches(const u8* record, i64 size, i64 origin, i64 start, Entry* entries, i64 count,
                             u8* texts, i64 text_room, u8* kept, i64 kept_room, i64 width, i64* used) {
  Output outputs[] = {{texts, text_room, 0}, {kept, kept_room, 0}};
  const Scanner s = Scanner{record, size, origin, 0}.moved(start);
  const bool is_listed = width == 4 ? Lister<uint32_t>{outputs[0], outputs[1]}.add_branches(s, entries, count)
                                    : Lister<u64>{outputs[0], outputs[1]}.add_branches(s, entries, count);
  used[0] = outputs[0].used, used[1] = outputs[1].used;
  return is_listed;
}
