// NumPy's scalar operations. No header is included: that keeps a host compile near 0.1 s.
typedef signed char i8;   typedef unsigned char u8;
typedef short i16;        typedef unsigned short u16;
typedef int i32;          typedef unsigned u32;
typedef long long i64;    typedef unsigned long long u64;
typedef float f32;        typedef double f64;

#ifdef __CUDACC__
#define FN __device__ __forceinline__
#define RARE __device__ __noinline__
#define LIBM(name) ::name
#define UNLIKELY(x) (x)
#define ROLLED _Pragma("unroll 1")  // a warp runs every part of an unrolled loop that any of its threads needs
typedef i32 narrow;  // an index that is known to fit 32 bits
FN u64 bits_of(f64 x) { return __double_as_longlong(x); }
FN f64 from_bits(u64 x) { return __longlong_as_double(x); }
FN int ones_in(u64 x) { return __popcll(x); }
FN int lowest_one(u32 x) { return __ffs(x) - 1; }
#else
#ifdef __OPTIMIZE__
#define FN inline __attribute__((always_inline))
#else
#define FN inline
#endif
#define RARE inline __attribute__((noinline))
#define LIBM(name) __builtin_##name
#define UNLIKELY(x) __builtin_expect(x, 0)
#define ROLLED
typedef i64 narrow;
FN u64 bits_of(f64 x) { u64 y; __builtin_memcpy(&y, &x, 8); return y; }
FN f64 from_bits(u64 x) { f64 y; __builtin_memcpy(&y, &x, 8); return y; }
FN int ones_in(u64 x) { return __builtin_popcountll(x); }
FN int lowest_one(u32 x) { return __builtin_ctz(x); }
#endif

FN f64 infinity() { return from_bits(0x7ff0000000000000ull); }
FN f64 not_a_number() { return from_bits(0x7ff8000000000000ull); }
template <class T> constexpr bool is_real = T(0.5) != T(0) && sizeof(T) > 1;
template <class T> constexpr bool is_signed = T(-1) < T(0);

namespace op {

#define REAL1(name, c) FN f32 name(f32 x) { return LIBM(c##f)(x); } FN f64 name(f64 x) { return LIBM(c)(x); }
#define REAL2(name, c) FN f32 name(f32 x, f32 y) { return LIBM(c##f)(x, y); } FN f64 name(f64 x, f64 y) { return LIBM(c)(x, y); }
REAL1(sqrt, sqrt) REAL1(cbrt, cbrt) REAL1(exp2, exp2) REAL1(expm1, expm1) REAL1(erf, erf)
REAL1(log2, log2) REAL1(log10, log10) REAL1(log1p, log1p)
REAL1(tan, tan) REAL1(arcsin, asin) REAL1(arccos, acos) REAL1(arctan, atan)
REAL1(arccosh, acosh) REAL1(arctanh, atanh)
REAL1(floor, floor) REAL1(ceil, ceil) REAL1(trunc, trunc) REAL1(rint, rint) REAL1(absolute, fabs)
REAL2(power, pow) REAL2(fmod, fmod) REAL2(copysign, copysign)
REAL2(nextafter, nextafter)

// On the host, the float32 versions of these are in cpu/host_math.h.
#ifdef __CUDACC__
REAL1(sin, sin) REAL1(cos, cos) REAL1(sinh, sinh) REAL1(arcsinh, asinh) REAL2(arctan2, atan2) REAL2(hypot, hypot)
REAL1(exp, exp) REAL1(log, log) REAL1(cosh, cosh) REAL1(tanh, tanh)
#else
#define WIDE(name, c) template <class... T> FN f64 name(T... x) { return LIBM(c)(x...); }
WIDE(sin, sin) WIDE(cos, cos) WIDE(sinh, sinh) WIDE(arcsinh, asinh) WIDE(arctan2, atan2) WIDE(hypot, hypot)
WIDE(exp, exp) WIDE(log, log) WIDE(cosh, cosh) WIDE(tanh, tanh)
#endif

// Integers wrap, which C++ promises only for unsigned ones.
#define WRAPPING(name, sign) template <class T> FN T name(T a, T b) { \
  if constexpr (is_real<T>) return a sign b; else return T(u64(a) sign u64(b)); }
WRAPPING(add, +) WRAPPING(subtract, -) WRAPPING(multiply, *)
#ifdef __CUDACC__
// These are never contracted into a fused multiply-add, which would round otherwise than NumPy.
FN f32 multiply(f32 a, f32 b) { return __fmul_rn(a, b); }
FN f64 multiply(f64 a, f64 b) { return __dmul_rn(a, b); }
#endif
template <class T> FN T divide(T a, T b) { return a / b; }
template <class T> FN T negative(T a) { if constexpr (is_real<T>) return -a; else return T(0 - u64(a)); }
template <class T> FN T absolute(T a) { return a < T(0) ? negative(a) : a; }
template <class T> FN T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> FN T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> FN bool less(T a, T b) { return a < b; }
template <class T> FN bool less_equal(T a, T b) { return a <= b; }
template <class T> FN bool equal(T a, T b) { return a == b; }
template <class T> FN bool not_equal(T a, T b) { return a != b; }
FN bool logical_not(bool a) { return !a; }
FN bool signbit(f64 a) { return bits_of(a) >> 63; }

template <class T> FN T bitwise_and(T a, T b) { return a & b; }
template <class T> FN T bitwise_or(T a, T b) { return a | b; }
template <class T> FN T bitwise_xor(T a, T b) { return a ^ b; }
template <class T> FN T invert(T a) { return T(~a); }
template <class T> FN T left_shift(T a, T b) { return u64(b) < 8 * sizeof(T) ? T(u64(a) << b) : T(0); }
template <class T> FN T right_shift(T a, T b) { return u64(b) < 8 * sizeof(T) ? T(a >> b) : a < T(0) ? T(-1) : T(0); }
template <class T> FN u64 magnitude(T a) { return a < T(0) ? 0 - u64(a) : u64(a); }
template <class T> FN u8 bitwise_count(T a) { return ones_in(magnitude(a)); }

template <class T> FN T fmod(T a, T b) { return b == 0 || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b); }
template <class T> RARE T far_remainder(T a, T b) {
  const T r = fmod(a, b);
  return r == 0 ? copysign(T(0), b) : (r < 0) != (b < 0) ? r + b : r;
}
// Angles are at most one period out. If this lands within the period, it has the same bits as fmod gives.
template <class T> FN T near_remainder(T a, T b) { return a + (a < 0 ? b : T(0)) - (a >= b ? b : T(0)); }
template <class T> FN T remainder(T a, T b) {
  if constexpr (is_real<T>) {
    const T r = near_remainder(a, b);
    return UNLIKELY(!(r >= 0 && r < b)) ? far_remainder(a, b) : r;
  } else {
    const T r = fmod(a, b);
    return r != 0 && (r < T(0)) != (b < T(0)) ? T(r + b) : r;
  }
}
template <class T> FN T floor_divide(T a, T b) {
  if constexpr (is_real<T>) {
    if (b == 0) return a / b;
    const T r = fmod(a, b), q = (a - r) / b - T(r != 0 && (r < 0) != (b < 0));
    if (q == 0) return copysign(T(0), a / b);
    return floor(q) + T(q - floor(q) > T(0.5));
  } else {
    if (b == 0) return 0;
    if (is_signed<T> && b == T(-1)) return negative(a);
    return T(a / b - (a % b != 0 && (a < T(0)) != (b < T(0))));
  }
}
template <class T> FN T power(T a, T b) {
  u64 result = 1, square = u64(a);
  for (u64 rest = b < T(0) ? 0 : u64(b); rest; rest >>= 1, square *= square) if (rest & 1) result *= square;
  return T(result);
}
FN u64 euclid(u64 a, u64 b) { while (b) { const u64 r = a % b; a = b; b = r; } return a; }
template <class T> FN T gcd(T a, T b) { return T(euclid(magnitude(a), magnitude(b))); }
template <class T> FN T lcm(T a, T b) {
  const u64 common = euclid(magnitude(a), magnitude(b));
  return common ? T(magnitude(a) / common * magnitude(b)) : T(0);
}
template <class T> FN T ldexp(T a, i64 n) { return T(LIBM(ldexp)(f64(a), int(maximum(minimum(n, 9999ll), -9999ll)))); }
template <class T> FN T mantissa(T a) { int e; return T(LIBM(frexp)(f64(a), &e)); }
template <class T> FN i32 exponent(T a) { int e = 0; LIBM(frexp)(f64(a), &e); return a - a == 0 ? e : 0; }

// A real that does not fit is undefined in C++; this gives what NumPy gives on x86-64.
template <class T, class F> FN T cast(F x) {
  if constexpr (!is_real<F> || is_real<T> || T(2) == T(1)) return T(x);
  else if constexpr (sizeof(T) < 4 || (sizeof(T) == 4 && is_signed<T>))
    return T(x > F(-2147483649.0) && x < F(2147483648.0) ? i32(x) : i32(1u << 31));
  else if (!is_signed<T> && sizeof(T) == 8 && x >= F(9223372036854775808.0))
    return x < F(18446744073709551616.0) ? T(u64(x)) : T(0);
  else return T(absolute(x) < F(9223372036854775808.0) ? i64(x) : i64(1ull << 63));
}
template <class T, class F> FN T truncate(F x) { return T(x); }
template <class T, class F> FN T reinterpret(F x) { union { F from; T to; } both = {x}; return both.to; }

template <class T> FN u64 order_key(T x) {
  if constexpr (is_real<T>) {
    const u64 bits = bits_of(x == 0 ? 0.0 : f64(x));
    return bits >> 63 ? ~bits : bits | 1ull << 63;
  } else return is_signed<T> ? u64(x) ^ 1ull << 63 : u64(x);
}

template <class T> FN T load(const T* array, i64 index, i64 limit) { return u64(index) < u64(limit) ? array[index] : T(0); }
FN bool within(i64 start, i64 stop, i64 limit) { return (u64(start) <= u64(stop)) & (u64(stop) <= u64(limit)); }
FN i64 span(i64 start, i64 stop, i64 limit) { return within(start, stop, limit) ? stop - start : 0; }
// These two are right for a tidy list. For any other, a length is at least not negative.
FN i64 offset(i64 start) { return start; }
FN i64 length(i64 start, i64 stop) { return subtract(stop, start) & 0x3fffffff; }
template <class T> FN i64 search(const T* array, i64 size, i64 start, i64 stop, T x) {
  i64 low = start, high = start + span(start, stop, size);
  while (low < high) {
    const i64 middle = (low + high) >> 1;
    if (x < array[middle]) high = middle; else low = middle + 1;
  }
  return low - start;
}

}  // namespace op

namespace fold {
#define FOLD(name, result) struct name { template <class T, class U> FN T operator()(T a, U item) const { const T b = item; return result; } };
FOLD(add, op::add(a, b)) FOLD(multiply, op::multiply(a, b)) FOLD(logical_or, a || b) FOLD(logical_and, a && b)
FOLD(minimum, b < a ? b : a) FOLD(maximum, b > a ? b : a)
}  // namespace fold
