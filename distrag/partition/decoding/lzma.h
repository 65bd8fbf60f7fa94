// Decodes one compressed chunk of LZMA2, on either device, with a coder of coders.h.
// A chunk is a run of symbols: literals of one byte, and matches that repeat earlier bytes. Each symbol gives at least
// a byte, so decoding ends. Input is read only through a window, and every match is checked before it is copied.
namespace lzma {

// A symbol takes at most 21 bytes, so the window is moved on only between symbols.
constexpr u32 WINDOW = 256, WINDOW_MARGIN = 32;
// The state sums up the latest symbols' kinds. From this one on, the latest was a match.
constexpr u32 STATES = 12, AFTER_MATCH = 7;

// The chances of a stream whose lc + lp is at most CONTEXT_BITS, and whose pb is at most PLACE_BITS.
template <u32 CONTEXT_BITS, u32 PLACE_BITS> struct Model {
  static constexpr u32 context_bits = CONTEXT_BITS, place_bits = PLACE_BITS, PLACES = 1 << PLACE_BITS;
  struct Lengths { u16 is_longer[2], trees[2][PLACES][8], longest[256]; };
  u16 is_match[STATES][PLACES], is_long[STATES][PLACES], is_repeat[STATES], is_older[3][STATES];
  u16 slots[4][64], near[128], aligned[16];
  Lengths lengths[2];
  u16 literals[1 << CONTEXT_BITS][0x300];
  u8 window[WINDOW + WINDOW_MARGIN];
};
// Every preset of xz fits the first. It takes 15 kB, and shared memory bounds how many warps a GPU runs at once.
typedef Model<3, 2> UsualModel;
typedef Model<4, 4> LargestModel;

// What one chunk leaves to the next. `distances` are the latest four, each less one.
struct Context { u32 lc, lp, pb, state, distances[4]; };

template <class Coder, class M> FN void reset(M& model, Context& context) {
  context = {context.lc, context.lp, context.pb};
  u16* const chances = (u16*)&model;
  const u32 count = (u16*)model.literals - chances + (0x300 << (context.lc + context.lp));
  Coder::for_each(count, [=](u32 k) { chances[k] = 1024; });
}

// A bit that the caller branches on anyway.
template <class Coder> FN bool flag(Coder& c, u16& at) {
  const Address place = address_of(&at);
  const u32 chance = chance_at(place), bound = (c.range >> 11) * chance;
  if (c.code < bound) return c.range = bound, set_chance(place, adapted(chance, false)), c.widen(), false;
  return c.range -= bound, c.code -= bound, set_chance(place, adapted(chance, true)), c.widen(), true;
}

template <class Coder> FN u32 lowest_bit_first(Coder& c, u16* chances, u32 bits) {
  u32 node = 1, value = 0;
  ROLLED for (u32 k = 0; k < bits; ++k) {
    const u32 one = c.bit(chances[node]);
    node = 2 * node + one, value |= one << k;
  }
  return value;
}

// Appends bits to `value` that are as likely zero as one.
template <class Coder> FN u32 even_bits(Coder& c, u32 value, u32 bits) {
  u32 zeros = ~value;
  ROLLED do {
    c.range >>= 1;
    const u32 rest = c.code - c.range;
    zeros = zeros << 1 | rest >> 31, c.code = rest + (c.range & i32(rest) >> 31);
    c.widen();
  } while (--bits);
  return ~zeros;
}

template <class Coder, class Lengths> FN u32 match_length(Coder& c, Lengths& lengths, u32 place) {
  const bool is_longer = flag(c, lengths.is_longer[0]);
  if (is_longer && flag(c, lengths.is_longer[1])) return 18 + c.template tree<8>(lengths.longest);
  return 2 + 8 * is_longer + c.template tree<3>(lengths.trees[is_longer][place]);
}

// Less one. A slot tells the two highest bits and how many follow.
template <class Coder, class M> FN u32 match_distance(Coder& c, M& model, u32 length) {
  const u32 slot = c.template tree<6>(model.slots[least(length - 2, 3)]), top = 2 | slot & 1, bits = slot / 2 - 1;
  if (slot >= 14) {
    const u32 high = even_bits(c, top, bits - 4), backwards = c.template tree<4>(model.aligned);
    return high << 4 | u32(0xf7b3d591e6a2c480ull >> 4 * backwards) & 15;
  }
  return slot < 4 ? slot : (top << bits) + lowest_bit_first(c, model.near + (top << bits) - slot, bits);
}

// The chunk gives out[at:end], of which the bytes before `stop` are wanted. No match goes back more than `reach`.
struct Bounds { const u8* in; u32 packed; u8* out; u32 at, stop, end, reach; };

// False if the chunk is damaged.
template <class Coder, class M> FN bool decode(M& model, Context& context, const Bounds bounds) {
  if (bounds.packed < 5 || bounds.in[0]) return false;
  u8* const out = bounds.out;
  const Address window = address_of(model.window);
  const u32 lc = context.lc, places = (1 << context.pb) - 1, literal_places = (1 << context.lp) - 1;
  u32 at = bounds.at, state = context.state, last = at ? out[at - 1] : 0, taken = 5;
  u32 d0 = context.distances[0], d1 = context.distances[1], d2 = context.distances[2], d3 = context.distances[3];
  Coder c{~0u, big_endian<u32>(bounds.in + 1), window};
  if (state >= AFTER_MATCH) c.resume(out, at, d0 + 1);
  const auto literals = [&](u32 before) { return model.literals[((at & literal_places) << 8 | before) >> (8 - lc)]; };

  while (at < bounds.stop) {
    if (taken > bounds.packed) return false;
    // The stream's index and footer follow every chunk, so the byte after it can be read.
    const u8* const in = bounds.in + taken;
    Coder::for_each(least(bounds.packed - taken + 1, WINDOW + WINDOW_MARGIN), [&](u32 k) { model.window[k] = in[k]; });
    c.move_to(window);
    do {
      const u32 place = at & places;
      if (!flag(c, model.is_match[state][place])) {
        if (state < AFTER_MATCH) {
          last = c.template tree<8>(literals(last));
          state -= least(state, 3);
        } else {
          last = c.guided_literal(literals(c.last_repeated(out, at)), c.predicted(out, at, d0 + 1));
          state -= state < 10 ? 3 : 6;
        }
        out[at++] = last;
        continue;
      }
      u32 length = 1;
      if (!flag(c, model.is_repeat[state])) {
        length = match_length(c, model.lengths[0], place);
        d3 = d2, d2 = d1, d1 = d0, d0 = match_distance(c, model, length);
        state = state < AFTER_MATCH ? 7 : 10;
      } else {
        bool is_long = true;
        if (!flag(c, model.is_older[0][state])) {
          is_long = flag(c, model.is_long[state][place]);
        } else {
          u32 chosen = d1;
          if (flag(c, model.is_older[1][state])) {
            chosen = d2;
            if (flag(c, model.is_older[2][state])) chosen = d3, d3 = d2;
            d2 = d1;
          }
          d1 = d0, d0 = chosen;
        }
        if (is_long) length = match_length(c, model.lengths[1], place);
        state = state >= AFTER_MATCH ? 11 : is_long ? 8 : 9;
      }
      if (UNLIKELY(d0 >= least(at, bounds.reach) || length > bounds.end - at)) return false;
      c.repeat(out, at, d0 + 1, length, bounds.end);
      at += length;
    } while (at < bounds.stop && c.cursor < window + WINDOW);
    taken += c.cursor - window;
  }
  c.settle();
  context.state = state;
  context.distances[0] = d0, context.distances[1] = d1, context.distances[2] = d2, context.distances[3] = d3;
  return bounds.stop < bounds.end ? taken <= bounds.packed : taken == bounds.packed && !c.code;
}

}  // namespace lzma
