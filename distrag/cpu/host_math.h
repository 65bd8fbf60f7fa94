// float32 functions for the host. The C library's branch on the argument's range, which is mispredicted for every
// other angle, and cannot be vectorised. These work in float64 without branches, and leave the extremes to the library.
namespace series {
using op::absolute; using op::copysign;

#ifdef __FP_FAST_FMA
FN f64 step(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
#else
FN f64 step(f64 a, f64 b, f64 c) { return a * b + c; }
#endif
FN f64 blend(u64 mask, f64 a, f64 b) { return from_bits((bits_of(a) & mask) | (bits_of(b) & ~mask)); }
// Bits, and not a comparison, which the compiler would branch on.
FN f64 if_less(f64 x, f64 y, f64 a, f64 b) { return blend(0 - (bits_of(x - y) >> 63), a, b); }

// Evaluates both series, so that a sine and a cosine of one angle share all the work.
FN f32 turned(f32 x, int quarters) {
  const f64 shifted = step(x, 0.6366197723675814, 0x1.8p52), back = 0x1.8p52 - shifted;
  const f64 r = step(back, 6.077100506506192e-11, step(back, 0x1.921fb544p0, x)), a = r * r, b = a * a;
  const f64 sine = r * step(b, step(b, 1.0 / 362880, step(a, -1.0 / 5040, 1.0 / 120)), step(a, -1.0 / 6, 1));
  const f64 cosine = step(b, step(b, step(a, -1.0 / 3628800, 1.0 / 40320), step(a, -1.0 / 720, 1.0 / 24)), step(a, -0.5, 1));
  const u64 quadrant = bits_of(shifted) + quarters;
  return f32(from_bits(bits_of(blend(0 - (quadrant & 1), cosine, sine)) ^ (quadrant & 2) << 62));
}
FN f32 sin(f32 x) { const f32 value = turned(x, 0); return x == 0 ? x : value; }
FN f32 cos(f32 x) { return turned(x, 1); }

FN f32 arctan2(f32 y, f32 x) {
  const f64 across = absolute(x), up = absolute(y), sum = across + up;
  // The angle from the nearest of an axis and a diagonal is at most pi / 8.
  const f64 low = across < up ? across : up, high = across < up ? up : across, edge = high * 0.41421356237309503;
  const f64 t = if_less(edge, low, low - high, low) / if_less(edge, low, sum, high), a = t * t, b = a * a, c = b * b;
  const f64 head = step(b, step(a, -1.0 / 7, 1.0 / 5), step(a, -1.0 / 3, 1));
  const f64 tail = step(c, 1.0 / 17, step(b, step(a, -1.0 / 15, 1.0 / 13), step(a, -1.0 / 11, 1.0 / 9)));
  f64 angle = step(t, step(c, tail, head), if_less(edge, low, 0.7853981633974483, 0));
  angle = if_less(across, up, 1.5707963267948966 - angle, angle);
  return copysign(f32(if_less(x, 0, 3.141592653589793 - angle, angle)), y);
}
FN f32 hypot(f32 x, f32 y) { return f32(op::sqrt(step(x, x, f64(y) * y))); }

// exp(x) is `up * (even + odd)`, and exp(-x) is `down * (even - odd)`.
struct Exponential {
  f64 up, down, even, odd;
  FN Exponential(f64 x) {
    const f64 shifted = step(x, 1.4426950408889634, 0x1.8p52), r = step(0x1.8p52 - shifted, 0.6931471805599453, x), a = r * r;
    up = from_bits(bits_of(1.0) + (bits_of(shifted) << 52)), down = from_bits(bits_of(1.0) - (bits_of(shifted) << 52));
    even = step(a, step(a, step(a, step(a, 1.0 / 40320, 1.0 / 720), 1.0 / 24), 0.5), 1);
    odd = r * step(a, step(a, step(a, step(a, 1.0 / 362880, 1.0 / 5040), 1.0 / 120), 1.0 / 6), 1);
  }
  FN f64 difference() const { return step(even, up - down, odd * (up + down)); }
  FN f64 sum() const { return step(even, up + down, odd * (up - down)); }
};
FN f32 exp(f32 x) { const Exponential e(x); return f32(e.up * (e.even + e.odd)); }
FN f32 sinh(f32 x) { return copysign(f32(Exponential(x).difference() * 0.5), x); }
FN f32 cosh(f32 x) { return f32(Exponential(x).sum() * 0.5); }
FN f32 tanh(f32 x) { const Exponential e(x); return copysign(f32(e.difference() / e.sum()), x); }

// x is a power of two times a number between the square roots of a half and of two.
FN f64 logarithm(f64 x) {
  const u64 exponent = (bits_of(x) + (bits_of(1.0) - bits_of(0.7071067811865476))) >> 52;
  const f64 m = from_bits(bits_of(x) - ((exponent - 1023) << 52)), t = (m - 1) / (m + 1), a = t * t, b = a * a;
  const f64 rest = step(b, step(b, step(a, 2.0 / 11, 2.0 / 9), step(a, 2.0 / 7, 2.0 / 5)), step(a, 2.0 / 3, 2));
  return step(from_bits(bits_of(0x1p52) | exponent) - (0x1p52 + 1023), 0.6931471805599453, t * rest);
}
FN f32 log(f32 x) { return f32(logarithm(x)); }
FN f32 arcsinh(f32 x) {
  const f32 value = copysign(f32(logarithm(absolute(x) + op::sqrt(step(x, x, 1)))), x);
  return absolute(x) < 0x1p-13f ? x : value;
}

}  // namespace series

// Each function, its name in the C library, its parameters, and where its series holds.
#define EACH_SERIES(F) \
  F(sin, sinf, (f32 x), (x), op::absolute(x) < 1e5f) F(cos, cosf, (f32 x), (x), op::absolute(x) < 1e5f) \
  F(exp, expf, (f32 x), (x), op::absolute(x) < 700) F(tanh, tanhf, (f32 x), (x), op::absolute(x) < 700) \
  F(sinh, sinhf, (f32 x), (x), op::absolute(x) < 700) F(cosh, coshf, (f32 x), (x), op::absolute(x) < 700) \
  F(log, logf, (f32 x), (x), (x > 0) & (x < 3e38f)) F(arcsinh, asinhf, (f32 x), (x), op::absolute(x) < 3e38f) \
  F(hypot, hypotf, (f32 x, f32 y), (x, y), (x == x) & (y == y)) \
  F(arctan2, atan2f, (f32 y, f32 x), (y, x), ((x != 0) | (y != 0)) & (op::absolute(x) + op::absolute(y) < 3e38f))

namespace op {
#define ANY_ARGUMENT(name, c, parameters, arguments, holds) \
  FN f32 name parameters { return UNLIKELY(!(holds)) ? LIBM(c) arguments : series::name arguments; }
EACH_SERIES(ANY_ARGUMENT)
}
