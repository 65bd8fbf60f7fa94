// Random numbers as pure functions of their operands.

// `distrag.random`: of (seed, row, place), from Philox4x32-10 (Salmon et al., SC 2011).
namespace philox {

// `randomness/distributions.py` has the same numbers.
enum Stream { UNIFORM, NORMAL, EXPONENTIAL, POISSON };
struct Uniforms { f64 u, v; };  // in [0, 1)

FN f64 unit(u32 high, u32 low) { return f64((u64(high) << 32 | low) >> 11) * 0x1p-53; }

// The counter holds 48 bits of the row, the stream, the attempt and the place.
FN Uniforms draw(u64 seed, u64 row, u64 place, u32 stream, u32 attempt) {
  u32 a = u32(row), b = u32(row >> 32) | stream << 16 | attempt << 20, c = u32(place), d = u32(place >> 32);
  u32 key0 = u32(seed), key1 = u32(seed >> 32);
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9u, key1 += 0xBB67AE85u) {
    const u64 p = u64(a) * 0xD2511F53u, q = u64(c) * 0xCD9E8D57u;
    a = u32(q >> 32) ^ b ^ key0, b = u32(q), c = u32(p >> 32) ^ d ^ key1, d = u32(p);
  }
  return {unit(a, b), unit(c, d)};
}

// log P(k), given k - mean. Stirling's series keeps the digits that k log(mean) - log(k!) would cancel.
FN f64 log_poisson(f64 k, f64 excess, f64 mean) {
  if (k < 16) {
    f64 factorial = 1;
    for (f64 j = 2; j <= k; ++j) factorial *= j;
    return k * op::log(mean) - mean - op::log(factorial);
  }
  const f64 r = 1 / (k * k), series = (1.0 / 12 - r * (1.0 / 360 - r / 1260)) / k;
  return excess - k * op::log1p(excess / mean) - 0.5 * op::log(6.283185307179586 * k) - series;
}

// It ends for any mean, because it is also evaluated where a check is about to fail.
RARE i64 poisson(u64 seed, u64 row, u64 place, f64 mean) {
  if (!(mean > 0 && mean < 0x1p63)) return 0;
  if (mean < 10) {
    f64 rest = draw(seed, row, place, POISSON, 0).u, term = op::exp(-mean);
    i64 k = 0;
    for (; rest >= term && term > 0x1p-60; term *= mean / f64(++k)) rest -= term;
    return k;
  }
  // Transformed rejection with a squeeze (Hoermann, Insurance: Mathematics and Economics 12, 1993).
  const f64 b = 0.931 + 2.53 * op::sqrt(mean), a = 0.02483 * b - 0.059, whole = op::floor(mean), part = mean - whole;
  for (u32 attempt = 0;; ++attempt) {
    const Uniforms pair = draw(seed, row, place, POISSON, attempt);
    const f64 u = pair.u - 0.5, margin = 0.5 - op::absolute(u);
    const f64 step = op::floor((2 * a / margin + b) * u + part + 0.43);
    if (step < -whole || (margin < 0.013 && pair.v > margin)) continue;
    if (margin >= 0.07 && pair.v <= 0.9277 - 3.6224 / (b - 2)) return i64(whole) + i64(step);
    const f64 height = pair.v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b);
    if (op::log(height) <= log_poisson(whole + step, step - part, mean)) return i64(whole) + i64(step);
  }
}

}  // namespace philox

// correctionlib's hashprng node: the XXH64 hash of its inputs seeds PCG32 (O'Neill, HMC-CS-2014-0905).
namespace hashprng {

// `trace/libraries/corrections/hashing.py` has the same numbers.
enum Draw { FLAT, COARSE_NORMAL, FIRST_NORMAL, SECOND_NORMAL };
constexpr u64 P1 = 0x9E3779B185EBCA87ull, P2 = 0xC2B2AE3D27D4EB4Full, P3 = 0x165667B19E3779F9ull,
              P4 = 0x85EBCA77C2B2AE63ull, P5 = 0x27D4EB2F165667C5ull;

FN u64 word(i64 x) { return u64(x); }
FN u64 word(f64 x) { return bits_of(x); }
FN u64 turned(u64 x, int by) { return x << by | x >> (64 - by); }
FN u64 absorbed(u64 lane, u64 word) { return turned(lane + word * P2, 31) * P1; }

template <int N> FN u64 hash(const u64 (&words)[N]) {
  constexpr int striped = N / 4 * 4;
  u64 h = P5;
  if (striped) {
    u64 lanes[] = {P1 + P2, P2, 0, 0 - P1};
    for (int k = 0; k < striped; ++k) lanes[k % 4] = absorbed(lanes[k % 4], words[k]);
    h = turned(lanes[0], 1) + turned(lanes[1], 7) + turned(lanes[2], 12) + turned(lanes[3], 18);
    for (const u64 lane : lanes) h = (h ^ absorbed(0, lane)) * P1 + P4;
  }
  h += 8 * N;
  for (int k = striped; k < N; ++k) h = turned(h ^ absorbed(0, words[k]), 27) * P1 + P4;
  h = (h ^ h >> 33) * P2;
  h = (h ^ h >> 29) * P3;
  return h ^ h >> 32;
}

constexpr u64 INCREMENT = 1442695040888963407ull;

FN u32 next(u64& state) {
  const u32 mixed = u32((state ^ state >> 18) >> 27), by = u32(state >> 59);
  state = state * 6364136223846793005ull + INCREMENT;
  return mixed >> by | mixed << (-by & 31);
}

// As C++'s generate_canonical, which stays below 1.
FN f64 flat(u64& state) {
  const f64 low = next(state), high = next(state);
  return op::minimum((low + high * 0x1p32) * 0x1p-64, 1 - 0x1p-53);
}

FN f64 drawn(i64 draw, u64 seed) {
  u64 state = seed + INCREMENT;
  next(state);
  if (draw == FLAT) return flat(state);
  while (true) {  // Marsaglia's polar method
    const f64 u = (draw == COARSE_NORMAL ? next(state) * 0x1p-31 : 2 * flat(state)) - 1;
    const f64 v = (draw == COARSE_NORMAL ? next(state) * 0x1p-31 : 2 * flat(state)) - 1;
    const f64 square = u * u + v * v;
    if (square > 0 && square < 1) return (draw == SECOND_NORMAL ? v : u) * op::sqrt(-2 * op::log(square) / square);
  }
}

}  // namespace hashprng

namespace op {

// The place of item k of the list at `outer`. A row's own place is zero.
FN u64 random_place(u64 outer, i64 k) {
  outer = (outer ^ outer >> 32) * 0xD6E8FEB86659FD93ull;
  outer = (outer ^ outer >> 32) * 0xD6E8FEB86659FD93ull;
  return (outer ^ outer >> 32) + u64(k) + 1;
}

FN f64 random(i64 stream, u64 seed, i64 row, u64 place) {
  const philox::Uniforms pair = philox::draw(seed, row, place, stream, 0);
  if (stream == philox::UNIFORM) return pair.u;
  const f64 exponential = -log1p(-pair.u);
  return stream == philox::EXPONENTIAL ? exponential : sqrt(2 * exponential) * cos(6.283185307179586 * pair.v);
}
FN i64 random(i64, u64 seed, i64 row, u64 place, f64 mean) { return philox::poisson(seed, row, place, mean); }

template <class... T> FN f64 hashed_random(i64 draw, T... inputs) {
  const u64 words[] = {hashprng::word(inputs)...};
  return hashprng::drawn(draw, hashprng::hash(words));
}

}  // namespace op

