// float32 functions for the host. The C library's branch on the argument's range, which is mispredicted for every
// other angle. These work in float64 without such branches, and leave only the extremes to the library.
#ifndef __CUDACC__
namespace op {

#ifdef __FP_FAST_FMA
FN f64 step(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
#else
FN f64 step(f64 a, f64 b, f64 c) { return a * b + c; }
#endif
FN f64 chosen(bool first, f64 a, f64 b) { const u64 mask = 0 - u64(first); return from_bits((bits_of(a) & mask) | (bits_of(b) & ~mask)); }

// Evaluates both series, so that a sine and a cosine of one angle share all the work.
FN f32 turned(f32 x, int quarters) {
  const f64 shifted = step(x, 0.6366197723675814, 0x1.8p52), back = 0x1.8p52 - shifted;
  const f64 r = step(back, 6.077100506506192e-11, step(back, 0x1.921fb544p0, x)), a = r * r, b = a * a;
  const f64 sine = r * step(b, step(b, 1.0 / 362880, step(a, -1.0 / 5040, 1.0 / 120)), step(a, -1.0 / 6, 1));
  const f64 cosine = step(b, step(b, step(a, -1.0 / 3628800, 1.0 / 40320), step(a, -1.0 / 720, 1.0 / 24)), step(a, -0.5, 1));
  const u64 quadrant = bits_of(shifted) + quarters;
  return f32(from_bits(bits_of(chosen(quadrant & 1, cosine, sine)) ^ (quadrant & 2) << 62));
}
FN f32 sin(f32 x) { return UNLIKELY(!(absolute(x) < 1e5f) || x == 0) ? LIBM(sinf)(x) : turned(x, 0); }
FN f32 cos(f32 x) { return UNLIKELY(!(absolute(x) < 1e5f) || x == 0) ? LIBM(cosf)(x) : turned(x, 1); }

FN f32 arctan2(f32 y, f32 x) {
  const f64 across = absolute(x), up = absolute(y), sum = across + up;
  if (UNLIKELY(!(sum > 0 && sum < 1e39))) return LIBM(atan2f)(y, x);
  // The angle from the nearest of an axis and a diagonal is at most pi / 8.
  const f64 low = across < up ? across : up, high = across < up ? up : across;
  const bool diagonal = low > high * 0.41421356237309503;
  const f64 t = chosen(diagonal, low - high, low) / chosen(diagonal, sum, high), a = t * t, b = a * a, c = b * b;
  const f64 head = step(b, step(a, -1.0 / 7, 1.0 / 5), step(a, -1.0 / 3, 1));
  const f64 tail = step(c, 1.0 / 17, step(b, step(a, -1.0 / 15, 1.0 / 13), step(a, -1.0 / 11, 1.0 / 9)));
  f64 angle = step(t, step(c, tail, head), chosen(diagonal, 0.7853981633974483, 0));
  angle = chosen(across < up, 1.5707963267948966 - angle, angle);
  return copysign(f32(chosen(x < 0, 3.141592653589793 - angle, angle)), y);
}

FN f32 hypot(f32 x, f32 y) {
  const f64 square = step(x, x, f64(y) * y);
  return UNLIKELY(square != square) ? LIBM(hypotf)(x, y) : f32(sqrt(square));
}
FN f32 sinh(f32 x) {
  if (UNLIKELY(absolute(x) < 0x1p-13f)) return x;
  const f64 rising = exp(f64(x));
  return f32((rising - 1 / rising) * 0.5);
}
FN f32 arcsinh(f32 x) {
  if (UNLIKELY(absolute(x) < 0x1p-13f)) return x;
  return copysign(f32(log(absolute(x) + sqrt(step(x, x, 1)))), x);
}

}  // namespace op
#endif
