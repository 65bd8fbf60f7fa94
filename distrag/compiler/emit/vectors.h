// The functions of whole vectors: dense layers and decision trees. See `ir/vectors.py` and `models/forests.py`.
template <class T, int N> struct Vector {
  T at[N];
  FN T operator[](i64 k) const { return at[k]; }
};

namespace vectors {

#ifdef __CUDACC__
#define UNROLLED _Pragma("unroll")
#define LONG FN
#else
#define UNROLLED _Pragma("GCC unroll 8")
#define LONG RARE  // a call costs next to nothing, and several classes or models then share the code
#endif

// One step in a tree must wait for the last, so several trees are walked at once. `forests.py` has the same number.
constexpr int AT_ONCE = 8;

// The weights hold TILE columns at a time, row by row. TILE is a multiple of four.
template <class T, int M, int TILE, int N> LONG Vector<T, M> dense(const Vector<T, N>& x, const T* weights) {
#ifdef __CUDACC__
  typedef T Lanes;
  const Lanes* next = (const Lanes*)__builtin_assume_aligned(weights, 16);  // so that one load takes several
#else
  // Left to itself, the compiler keeps the sums in memory, which takes three times as long.
  typedef T Lanes __attribute__((vector_size(TILE % 8 ? 4 * sizeof(T) : 32), aligned(sizeof(T))));
  const Lanes* next = (const Lanes*)weights;
#endif
  constexpr int PARTS = TILE * sizeof(T) / sizeof(Lanes);
  T padded[(M + TILE - 1) / TILE * TILE];
  ROLLED for (int first = 0; first < M; first += TILE) {
    Lanes sums[PARTS] = {};
    for (int row = 0; row < N; ++row, next += PARTS) UNROLLED for (int k = 0; k < PARTS; ++k) sums[k] += x.at[row] * next[k];
    UNROLLED for (int k = 0; k < PARTS; ++k) *(Lanes*)(padded + first + k * (TILE / PARTS)) = sums[k];
  }
  Vector<T, M> y;
  for (int k = 0; k < M; ++k) y.at[k] = padded[k];
  return y;
}

// How many of its thresholds each feature has reached, twice: with NaN below them all, and with NaN above.
// Each feature's thresholds are a complete search tree of so many levels, in which node k has 2k and 2k + 1 below it.
template <class Rank, int M, class T, int N> LONG Vector<Rank, M> ranks(const Vector<T, N>& x, const T* thresholds, i64 levels) {
  Vector<Rank, M> found;
  const u32 size = 1u << levels;
  for (int first = 0; first < N; first += AT_ONCE) {
    u32 at[AT_ONCE];
    UNROLLED for (int k = 0; k < AT_ONCE; ++k) at[k] = 1;
    ROLLED for (int level = 0; level < int(levels); ++level)
      UNROLLED for (int k = 0; k < AT_ONCE; ++k) if (first + k < N)
        at[k] += at[k] + (thresholds[(first + k) * size + at[k]] <= x.at[first + k]);
    UNROLLED for (int k = 0; k < AT_ONCE; ++k) if (first + k < N) {
      const T value = x.at[first + k];
      found.at[2 * (first + k)] = at[k] - size;
      found.at[2 * (first + k) + 1] = value != value ? 0xffff : at[k] - size;
    }
  }
  return found;
}

// A test holds the place of a rank in its low half, and in its high half what that rank must exceed.
template <int N> FN bool goes_right(const Vector<u16, N>& ranks, u32 test) { return test >> 16 < ranks.at[test & 0xffff]; }

// The sum of the leaves of complete trees, numbered as above. Each leaf has W values.
template <class T, int W, int DEPTH, int N>
LONG Vector<T, W> complete_trees(const Vector<u16, N>& ranks, const u32* tests, const T* leaves, i64 trees) {
  constexpr int SIZE = 1 << DEPTH;
  Vector<T, W> sums = {};
  ROLLED for (int left = trees; left > 0; left -= AT_ONCE, tests += AT_ONCE * SIZE, leaves += AT_ONCE * SIZE * W) {
    narrow at[AT_ONCE];
    UNROLLED for (int k = 0; k < AT_ONCE; ++k) at[k] = 1;
    UNROLLED for (int level = 0; level < DEPTH; ++level)
      UNROLLED for (int k = 0; k < AT_ONCE; ++k) at[k] += at[k] + goes_right(ranks, (tests + k * SIZE)[at[k]]);
    UNROLLED for (int k = 0; k < AT_ONCE; ++k)
      for (int w = 0; w < W; ++w) sums.at[w] += (leaves + (k - 1) * SIZE * W)[at[k] * W + w];
  }
  return sums;
}

// The same for trees of any shape. A node is its test and the first of its two children, and a leaf leads to itself.
// The roots come first.
template <class T, int W, int N>
LONG Vector<T, W> linked_trees(const Vector<u16, N>& ranks, const u64* nodes, const T* leaves, i64 trees) {
  Vector<T, W> sums = {};
  ROLLED for (int first = 0; first < int(trees); first += AT_ONCE) {
    u32 at[AT_ONCE];
    UNROLLED for (int k = 0; k < AT_ONCE; ++k) at[k] = first + k;
    for (u32 moved = 1; moved;) {
      moved = 0;
      UNROLLED for (int k = 0; k < AT_ONCE; ++k) {
        const u64 node = nodes[at[k]];
        const u32 next = u32(node >> 32) + goes_right(ranks, u32(node));
        moved |= next ^ at[k], at[k] = next;
      }
    }
    UNROLLED for (int k = 0; k < AT_ONCE; ++k) for (int w = 0; w < W; ++w) sums.at[w] += leaves[i64(at[k]) * W + w];
  }
  return sums;
}

}  // namespace vectors
