// What a CPU kernel needs to work on a block of rows at a time; see `blocks.py`.
#define INLINED __attribute__((always_inline))
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

// A block's columns should stay in the second-level cache, and a strip's values in the first.
constexpr int BLOCK_ROWS = 2048, BLOCK_ITEMS = 16384, STRIP = 512;

// Functions without branches, which note an argument that they cannot take. The careful ones give the same bits.
struct Quick {
  i32 missed = 0;
#define QUICK(name, c, parameters, arguments, holds) FN f32 name parameters { missed |= !(holds); return series::name arguments; }
  EACH_SERIES(QUICK)
  template <class T> FN T remainder(T a, T b) {
    const T r = op::near_remainder(a, b);
    missed |= !((r >= 0) & (r < b));
    return r;
  }
  template <class T> FN T shortcut(T, T guess, bool is_sure) { missed |= !is_sure; return guess; }
};
struct Careful {
#define CAREFUL(name, c, parameters, arguments, holds) RARE f32 name parameters { return op::name arguments; }
  EACH_SERIES(CAREFUL)
  template <class T> FN T remainder(T a, T b) { return op::remainder(a, b); }
  template <class T> FN T shortcut(T exact, T, bool) { return exact; }
};

template <class F> FN void each(i64 first, i64 count, F compute) {
  Quick quick;
  INDEPENDENT for (i64 at = 0; at < count; ++at) compute(first + at, at, quick);
  Careful careful;
  if (!quick.missed) return;
  INDEPENDENT for (i64 at = 0; at < count; ++at) compute(first + at, at, careful);
}

template <class F> FN bool every(i64 begin, i64 end, F holds) {
  i64 failed = 0;
  for (i64 row = begin; row < end; ++row) failed |= !holds(row);
  return !failed;
}

template <class T> FN void shorten(const T* offsets, i64 begin, i64& end) {
  while (end - begin > 1 && offsets[end] - offsets[begin] > BLOCK_ITEMS) end = begin + (end - begin) / 2;
}

// A value for each item of a block, and one more.
template <class T> struct Staged {
  T* data = nullptr;
  i64 room = 0;
  FN ~Staged() { __builtin_free(data); }
  FN T* fit(Status* status, i64 count) {
    if (count < room) return data;
    __builtin_free(data);
    room = op::maximum(count, i64(BLOCK_ITEMS)) + 1;
    if (!(data = (T*)__builtin_malloc(room * sizeof(T)))) status->scratch_used = room * sizeof(T);
    return data;
  }
};

// Replaces each value by the sum of those before it.
template <class T> FN void sum_up(T* values, i64 count) {
  T total = 0;
#pragma GCC unroll 4
  for (i64 k = 0; k < count; ++k) { const T value = values[k]; values[k] = total; total = op::add(total, value); }
  values[count] = total;
}

template <class T> struct Repeated { T value; FN T operator[](int) const { return value; } };
namespace fold { FOLD(set, b) }

template <class Fold, class T, class I, class V> FN void update_all(Fold fold, const Cells<T> cells, I index, V values, int count) {
#pragma GCC unroll 4
  for (int k = 0; k < count; ++k) accumulate(fold, cells, index[k], T(values[k]));
}

// A negative index marks a value that a guard dropped. No branch depends on it.
template <class Fold, class T, class I, class V> FN void update_some(Fold fold, const Cells<T> cells, I index, V values, int count) {
  u16 kept[STRIP];
  i64 total = 0;
#pragma GCC unroll 4
  for (int k = 0; k < count; ++k) kept[total] = k, total += index[k] >= 0;
  for (i64 k = 0; k < total; ++k) accumulate(fold, cells, index[kept[k]], T(values[kept[k]]));
}

template <class Fold, class T, class V> FN void update_one(Fold fold, const Cells<T> cells, i64 index, V values, int count, T empty) {
  T parts[16];
  for (T& part : parts) part = empty;
  int k = 0;
  for (; k + 16 <= count; k += 16) for (int lane = 0; lane < 16; ++lane) parts[lane] = fold(parts[lane], values[k + lane]);
  for (T part : parts) empty = fold(empty, part);
  for (; k < count; ++k) empty = fold(empty, values[k]);
  accumulate(fold, cells, index, empty);
}

template <class T, class V> FN void store_all(const Cells<T> cells, i64 first, V values, i64 count) {
  if (!op::within(first, op::add(first, count), cells.size)) return;  // only beside an untidy row
  INDEPENDENT for (i64 k = 0; k < count; ++k) cells.data[first + k] = values[k];
}

template <class T, class F, class V> FN void append_some(const Cells<T> cells, i64& cursor, F flags, V values, int count) {
  T kept[STRIP];
  i64 total = 0;
#pragma GCC unroll 4
  for (int k = 0; k < count; ++k) kept[total] = values[k], total += flags[k];
  store_all(cells, cursor, kept, total);
  cursor += total;
}

// The barrier keeps this test, which is well predicted, ahead of the one that depends on the data.
FN bool outlasts(i64& tests) {
  if (++tests < 16) return false;
  asm volatile("");
  return true;
}

// It reads, because prefetch instructions are dropped when many wait. Long lists are read in order anyway.
template <class T> FN void prefetch(const volatile T* array, i64 first, i64 last) {
  if (last - first <= 4 * BLOCK_ITEMS) for (i64 k = first; k < last; k += 64 / sizeof(T)) array[k];
}

// The rows of a block that are to run, counted from its first. `keys` has an entry for each row of the block.
struct Order {
  u16 rows[BLOCK_ROWS];
  u8 keys[BLOCK_ROWS];
  const int all;
  int count;

  FN Order(int all) : all(all), count(all) { for (int k = 0; k < BLOCK_ROWS; ++k) rows[k] = k; }
  FN bool has_many() const { return count > all / 16; }

  RARE void keep_marked() {
    i64 kept = 0;
    for (int k = 0; k < all; ++k) rows[kept] = k, kept += keys[k];
    count = kept;
  }

  // A processor guesses that a loop will be as long as it was the last time. So rows of equal lengths go together,
  // unless most do already.
  RARE bool sort() {
    int changes = 0;
    for (int k = 1; k < all; ++k) changes += keys[k] != keys[k - 1];
    if (changes < all / 8) return false;
    u16 before[BLOCK_ROWS];
    u32 places[256] = {};
    const int n = count;
    for (int k = 0; k < n; ++k) ++places[keys[before[k] = rows[k]]];
    sum_up(places, 255);
    for (int k = 0; k < n; ++k) rows[places[keys[before[k]]]++] = before[k];
    return true;
  }
};
