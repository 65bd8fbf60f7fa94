// LZMA's range coder, once for a core and once for a warp. lzma.h decodes symbols with either.
// A coder gives one bit at a time, from the 11-bit chance that it is a zero, and then adapts that chance.
// It also makes the copies that matches ask for. Nothing here checks a bound: lzma.h has done so.
namespace lzma {

// Chances and input are reached by numbers, because a GPU's compiler does not keep pointers to shared memory short.
#ifdef __CUDACC__
typedef u32 Address;
FN Address address_of(const void* p) { return __cvta_generic_to_shared(p); }
FN u32 byte_at(Address a) { u32 x; asm volatile("ld.shared.u8 %0, [%1];" : "=r"(x) : "r"(a) : "memory"); return x; }
FN u32 chance_at(Address a) { u32 x; asm volatile("ld.shared.u16 %0, [%1];" : "=r"(x) : "r"(a)); return x; }
FN void set_chance(Address a, u32 x) { asm volatile("st.shared.u16 [%0], %1;" ::"r"(a), "r"(x)); }
#else
typedef u64 Address;
FN Address address_of(const void* p) { return Address(p); }
FN u32 byte_at(Address a) { return *(const u8*)a; }
FN u32 chance_at(Address a) { return *(const u16*)a; }
FN void set_chance(Address a, u32 x) { *(u16*)a = x; }
#endif

constexpr u32 NARROW = 1 << 24;  // a range below this takes in another byte
FN u32 least(u32 a, u32 b) { return a < b ? a : b; }
// A 32nd of the way towards the bit that came.
FN u32 adapted(u32 chance, bool one) { return (31 * chance + (one ? 31 : 2048)) >> 5; }

#ifndef __CUDACC__
// A core loses most to branches that it cannot predict, so the bits of a tree take none.
struct CoreCoder {
  u32 range, code;
  Address cursor;

  template <class F> static FN void for_each(u32 count, F f) {
    for (u32 k = 0; k < count; ++k) f(k);
  }

  FN void move_to(Address place) { cursor = place; }

  FN void widen() {
    if (range < NARROW) range <<= 8, code = code << 8 | byte_at(cursor++);
  }

  // Gives -1 for a zero and 0 for a one. `chance` becomes that of the next bit, whose two candidates are loaded early.
  FN i64 step(u16& at, u32& chance, u32 after_zero, u32 after_one) {
    const u32 bound = (range >> 11) * chance;
    i64 zero;
#ifdef __x86_64__  // compilers turn these choices back into branches
    const u32 before = code;
    range -= bound;
    asm("sub %5, %1; cmovb %5, %0; cmovb %6, %3; cmovb %4, %1; sbb %2, %2"
        : "+&r"(range), "+&r"(code), "=r"(zero), "+&r"(after_one) : "r"(before), "r"(bound), "r"(after_zero) : "cc");
#else
    zero = -i64(code < bound);
    range = zero ? bound : range - bound, code -= bound & ~zero, after_one = zero ? after_zero : after_one;
#endif
    widen();
    at = (31 * chance + 31 + (zero & 2017)) >> 5, chance = after_one;
    return zero;
  }

  FN bool bit(u16& at) {
    u32 chance = at;
    return !step(at, chance, 0, 0);
  }

  template <int BITS> FN u32 tree(u16* chances) {
    u64 node = 1;
    u32 chance = chances[1];
#pragma GCC unroll 8
    for (int left = BITS - 1; left >= 0; --left)
      node = 2 * node + 1 + step(chances[node], chance, left ? chances[2 * node] : 0, left ? chances[2 * node + 1] : 0);
    return node - (1 << BITS);
  }

  // A literal has three trees. While its bits are those of `predicted`, it takes its chances from the second where a
  // zero is predicted and from the third where a one is. From the first wrong bit on, it takes them from the first.
  FN u32 guided_literal(u16* chances, u32 predicted) {
    u64 node = 1, bits = predicted << 1, tree = 0x100 + (bits & 0x100);
    u32 chance = chances[tree + 1];
#pragma GCC unroll 8
    for (int left = 7; left >= 0; --left) {
      const u64 if_right = 0x100 + ((bits <<= 1) & 0x100);
      const u64 after_zero = if_right & -(tree >> 8 & 1), after_one = if_right & -(tree >> 9);
      const i64 zero = step(chances[tree + node], chance, left ? chances[after_zero + 2 * node] : 0,
                            left ? chances[after_one + 2 * node + 1] : 0);
      node = 2 * node + 1 + zero, tree = after_zero & zero | after_one & ~zero;
    }
    return node & 255;
  }

  // Up to seven bytes past the match are overwritten, but none from `end` on.
  FN void repeat(u8* out, u32 at, u32 distance, u32 count, u32 end) {
    u8* const to = out + at;
    const u8* from = to - distance;
    u64 k = 0;
    if (UNLIKELY(distance < 8 || count + 8 > end - at)) {
      const u32 singly = count + 8 > end - at ? count : least(count, 16);
      do to[k] = from[k]; while (++k < singly);
      if (k == count) return;
      from = to - 16 / distance * distance;  // the same pattern, from more than eight bytes back
    }
    do __builtin_memcpy(to + k, from + k, 8); while ((k += 8) < count);
  }

  FN void resume(const u8*, u32, u32) {}
  FN void settle() {}
  FN u32 last_repeated(const u8* out, u32 at) const { return out[at - 1]; }
  FN u32 predicted(const u8* out, u32 at, u32 distance) const { return out[at - distance]; }
};
#endif

// A value for each lane of a warp. On the host a loop stands for the lanes, so that the warp's code is tested there.
#ifdef __CUDACC__
template <class T> struct Lanes {
  T value;
  FN T& own(u32) { return value; }
  FN T of(u32 lane) const { return __shfl_sync(~0u, value, lane); }
};
template <class F> FN void each_lane(F f) { f(threadIdx.x); }
FN void join_lanes() { __syncwarp(); }
#else
template <class T> struct Lanes {
  T values[32];
  FN T& own(u32 lane) { return values[lane]; }
  FN T of(u32 lane) const { return values[lane]; }
};
template <class F> FN void each_lane(F f) { for (u32 lane = 32; lane--;) f(lane); }
FN void join_lanes() {}
#endif

// All lanes decode the same bits, and share out what is not a chain: copies, and the adapting of a tree's chances.
// No branch may depend on the lane. That keeps the lanes in step, and spares the instructions that bring them together.
// So where there are more lanes than things to do, the spare ones do the last thing again.
struct WarpCoder {
  u32 range, code;
  Address cursor;
  u32 next;
  // A match is loaded at once, but stored only at the next one, so that decoding goes on while memory answers.
  bool is_pending;
  Lanes<u8*> places;
  Lanes<u32> bytes;
  u32 last, following;

  template <class F> static FN void for_each(u32 count, F f) {
    join_lanes();
    ROLLED for (u32 k = 0; k < count; k += 32) each_lane([&](u32 lane) { f(least(k + lane, count - 1)); });
    join_lanes();
  }

  FN void move_to(Address place) { cursor = place, next = byte_at(place); }

  FN void widen() {
#ifdef __CUDACC__  // five instructions, where the compiler makes eight
    asm volatile(
        "{.reg .pred p; setp.lt.u32 p, %0, 0x1000000; @p shl.b32 %0, %0, 8; @p mad.lo.u32 %1, %1, 256, %2;"
        "@p add.u32 %3, %3, 1; @p ld.shared.u8 %2, [%3];}"
        : "+r"(range), "+r"(code), "+r"(next), "+r"(cursor));
#else
    if (range < NARROW) range <<= 8, code = code * 256 + next, next = byte_at(++cursor);
#endif
  }

  FN bool step(u32 chance) {
    const u32 bound = (range >> 11) * chance;
    const bool one = code >= bound;
    range = one ? range - bound : bound, code = least(code, code - bound);
    widen();
    return one;
  }

  FN bool bit(u16& at) {
    const u32 chance = chance_at(address_of(&at));
    const bool one = step(chance);
    set_chance(address_of(&at), adapted(chance, one));
    return one;
  }

  // A node's children stand at twice its distance from the tree's start. This gets there in two instructions.
  struct Descent {
    Address start, at, to_even, to_odd;
    FN Descent(const u16* chances) : start(address_of(chances)), at(start + 2), to_even(-start), to_odd(2 - start) {
      asm("" : "+r"(to_even), "+r"(to_odd));
    }
    FN void take(bool one) { at = 2 * at + (one ? to_odd : to_even); }
    FN u32 node() const { return (at - start) >> 1; }
  };

  // Each lane adapts one chance on the way to `leaf`. `place` is given the lane and the node that its bit led to.
  template <int BITS, class Place> static FN void adapt_path(u32 leaf, Place place) {
    Lanes<u32> chances;
    const auto reached = [=](u32 lane) { return leaf >> least(lane, BITS - 1); };
    each_lane([&](u32 lane) { chances.own(lane) = chance_at(place(lane, reached(lane))); });
    each_lane([&](u32 lane) { set_chance(place(lane, reached(lane)), adapted(chances.own(lane), reached(lane) & 1)); });
  }

  template <int BITS> FN u32 tree(u16* chances) {
    constexpr bool is_deep = BITS > 4;
    Descent d(chances);
    u32 chance = chance_at(d.at);
#pragma unroll
    for (int left = BITS - 1; left >= 0; --left) {
      const Address at = d.at;
      const bool one = step(chance);
      const u32 changed = adapted(chance, one);
      d.take(one);
      if (left) chance = chance_at(d.at);
      if (!is_deep) set_chance(at, changed);
    }
    if (is_deep) adapt_path<BITS>(d.node(), [&](u32, u32 node) { return d.start + (node & ~1); });
    return d.node() - (1 << BITS);
  }

  // The chances along the predicted byte's path are known beforehand, and eight lanes load one each.
  FN u32 guided_literal(u16* chances, u32 predicted) {
    Descent d(chances);
    const auto expected = [=](u32 lane) { return (predicted | 0x100) >> least(lane, 7); };
    const auto guide = [&](u32 node) { return d.start + (node & ~1) + 0x200 + (node & 1) * 0x200; };
    Lanes<Address> path;
    Lanes<u32> guesses;
    each_lane([&](u32 lane) { path.own(lane) = d.start + 2 * expected(lane), guesses.own(lane) = chance_at(guide(expected(lane))); });
    u32 chance = chance_at(guide(expected(7)));
#pragma unroll
    for (int left = 7; left >= 0; --left) {
      const u32 guess = left ? guesses.of(left - 1) : 0;
      d.take(step(chance));
      if (left) chance = chance_at(d.at), chance = d.at == path.of(left) ? guess : chance;
    }
    adapt_path<8>(d.node(), [&](u32 lane, u32 node) {
      return (node ^ expected(lane)) < 2 ? guide(expected(lane)) : d.start + (node & ~1);
    });
    return d.node() & 255;
  }

  FN void repeat(u8* out, u32 at, u32 distance, u32 count, u32) {
    settle();
    u32 from = at - distance;
    if (count > 32 || count >= distance) {
      for_each(count, [=](u32 k) { out[at + k] = out[from + k % distance]; });
      from += count - 1, at += count - 1, count = 1;
    }
    each_lane([&](u32 lane) {
      const u32 k = least(lane, count - 1);
      places.own(lane) = out + (at + k), bytes.own(lane) = out[from + k];
    });
    const u8* const after = out + (from + count);
    is_pending = true, last = after[-1], following = after[0];
  }

  FN void resume(const u8* out, u32 at, u32 distance) { last = out[at - 1], following = out[at - distance]; }

  FN void settle() {
    if (is_pending) each_lane([&](u32 lane) { *places.own(lane) = bytes.own(lane); });
    join_lanes();
  }

  FN u32 last_repeated(const u8*, u32) const { return last; }
  FN u32 predicted(const u8*, u32, u32) const { return following; }
};

}  // namespace lzma
