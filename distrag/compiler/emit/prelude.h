// What generated code needs besides arithmetic: errors, outputs and tables. `abi.py` declares the structures.
// A device's own header follows, and defines `raise_to`, `accumulate` and TABLE.

// Leaves the greater value in the cell, and gives the old one.
FN u64 raise_to(u64* cell, u64 value);

template <class T> FN void store(const Cells<T>& cells, i64 index, T value) { if (u64(index) < cells.size) cells.data[index] = value; }

// Which of up to 32 items passed a test.
struct Marks {
  u32 bits = 0; int tried = 0, count;
  template <class T> FN Marks(T left) : count(left < 32 ? left : 32) {}
  FN void mark(bool passed) {
    bits |= u32(passed) << tried++;
    asm("" : "+r"(bits));  // the loop is too short to repay vectors
  }
  FN int take() { const int place = lowest_one(bits); bits &= bits - 1; return place; }
};

// The earliest error that there can be. The host then repeats the launch with a kernel that assumes nothing.
FN void untidy(Status* status) { status->error = UNTIDY; }

RARE void fail(Status* status, u64 explain, i64 row, i64 check, i64 a, i64 b) {
  const u64 error = ~(u64(check) << ROW_BITS | u64(row));
  raise_to(&status->error, error);
  if (error == explain && !raise_to(&status->explained, 1)) status->first_detail = a, status->second_detail = b;
}

// Positions break ties, so every algorithm gives the stable order.
FN bool precedes(const u64* keys, i64 a, i64 b) { return keys[a] < keys[b] || (keys[a] == keys[b] && a < b); }

RARE void heap_sort(const u64* keys, i64* order, i64 n) {
  for (i64 k = 0; k < n; ++k) order[k] = k;
  for (i64 top = n / 2; n > 1;) {
    i64 moving;
    if (top > 0) moving = order[--top];
    else moving = order[--n], order[n] = order[0];
    i64 hole = top;
    for (i64 child; (child = 2 * hole + 1) < n; hole = child) {
      child += child + 1 < n && precedes(keys, order[child], order[child + 1]);
      if (!precedes(keys, moving, order[child])) break;
      order[hole] = order[child];
    }
    order[hole] = moving;
  }
}

FN void argsort(const u64* keys, i64* order, i64 n) {
  if (n > 32) return heap_sort(keys, order, n);
  for (i64 k = 0; k < n; ++k) {
    i64 hole = k;
    for (; hole > 0 && keys[k] < keys[order[hole - 1]]; --hole) order[hole] = order[hole - 1];
    order[hole] = k;
  }
}
