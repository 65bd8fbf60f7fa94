// The CPU's part of the prelude: outputs and tables.
FN u64 raise_to(u64* cell, u64 value) { const u64 old = *cell; *cell = old < value ? value : old; return old; }
template <class T, class Fold> FN void accumulate(Fold fold, const Cells<T>& cells, i64 index, T value) {
  if (u64(index) < cells.size) cells.data[index] = fold(cells.data[index], value);
}

struct Allocation {
  void* data = nullptr;
  FN ~Allocation() { if (UNLIKELY(data != nullptr)) __builtin_free(data); }
  FN void* take(Status* status, u64 bytes) {
    if (!(data = __builtin_malloc(bytes))) status->scratch_used = bytes;
    return data;
  }
};
#define TABLE(T, name, n, before, give_up) T name##_local[64]; Allocation name##_heap; \
  T* const name = UNLIKELY((n) > 64) ? (T*)name##_heap.take(s.context.status, (n) * sizeof(T)) : name##_local; if (!name) give_up
