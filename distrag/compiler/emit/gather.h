// The kernels that gather carried columns. They are the same for every program; `runtime/gathering.py` calls them.
// Each takes a range of work and some words. A position outside its column gives zero, or an empty list.
#ifdef __CUDACC__
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("GCC unroll 4")
#endif

enum Reading : i64 { FLAG = 0, LOW_BIT_FIRST = -1, HIGH_BIT_FIRST = -2, SIGNED_INDEX = -3, UNSIGNED_INDEX = -4 };
// A positive `reading` is the size of an item, which is copied as it is.
struct Column { const void* items; i64 length, reading; void* target; };
struct Take { const i64* positions; const Column* columns; i64 count; };
struct Measure { const i64* positions; const void* starts; const void* stops; i64 length, reading, limit; i64* counts; i64* broken; };
struct Spread { const i64* positions; const void* starts; i64 reading; const i64* offsets; i64 lists; i64* target; };

template <class T, class Read> FN void take_as(const Take& a, const Column c, i64 begin, i64 end, i64 step, Read read) {
  const i64* __restrict__ const positions = a.positions;
  T* __restrict__ const target = (T*)c.target;
  for (i64 k = begin; k < end; k += 4 * step) {
    T items[4];  // all are loaded before any is stored, so that the loads overlap
    UNROLLED for (int j = 0; j < 4; ++j) {
      const u64 at = k + j * step < end ? positions[k + j * step] : -1;
      items[j] = at < u64(c.length) ? T(read(at)) : T(0);
    }
    UNROLLED for (int j = 0; j < 4; ++j) if (k + j * step < end) target[k + j * step] = items[j];
  }
}

FN void take_column(const Take& a, const Column c, i64 begin, i64 end, i64 step) {
  const u8* const bytes = (const u8*)c.items;
  switch (c.reading) {
    case 1: return take_as<u8>(a, c, begin, end, step, [=](u64 at) { return bytes[at]; });
    case 2: return take_as<u16>(a, c, begin, end, step, [=](u64 at) { return ((const u16*)bytes)[at]; });
    case 4: return take_as<u32>(a, c, begin, end, step, [=](u64 at) { return ((const u32*)bytes)[at]; });
    case 8: return take_as<u64>(a, c, begin, end, step, [=](u64 at) { return ((const u64*)bytes)[at]; });
    case FLAG: return take_as<u8>(a, c, begin, end, step, [=](u64 at) { return bytes[at] != 0; });
    default:
      const int flip = c.reading == HIGH_BIT_FIRST ? 7 : 0;
      return take_as<u8>(a, c, begin, end, step, [=](u64 at) { return bytes[at / 8] >> (at % 8 ^ flip) & 1; });
  }
}

FN i64 index_at(const void* items, i64 reading, i64 at) {
  return reading == SIGNED_INDEX ? i64(((const i32*)items)[at]) : reading == UNSIGNED_INDEX ? i64(((const u32*)items)[at]) : ((const i64*)items)[at];
}

// `broken` is left with one more than the position of some list that is not valid.
FN void measure_list(const Measure& a, i64 k) {
  const i64 at = a.positions[k];
  const bool exists = u64(at) < u64(a.length);
  const i64 start = exists ? index_at(a.starts, a.reading, at) : 0, stop = exists ? index_at(a.stops, a.reading, at) : 0;
  const bool is_valid = start == stop || (u64(start) <= u64(stop) && u64(stop) <= u64(a.limit));
  a.counts[k] = is_valid ? stop - start : 0;
  if (!is_valid) *a.broken = at + 1;
}

// The list that holds an item of the result.
FN i64 list_of(const Spread& a, i64 item) {
  i64 low = 0;
  for (i64 high = a.lists; high - low > 1;) {
    const i64 middle = (low + high) / 2;
    if (a.offsets[middle] <= item) low = middle; else high = middle;
  }
  return low;
}

// What to add to the place of one of the list's items in the result, to get its place in the source.
FN i64 shift_of(const Spread& a, i64 list) { return index_at(a.starts, a.reading, a.positions[list]) - a.offsets[list]; }

#ifdef __CUDACC__
#define KERNEL(name, Words) extern "C" __global__ void name(i64 end, const Words a)
#define FIRST (blockIdx.x * i64(blockDim.x) + threadIdx.x)
#define STEP (gridDim.x * i64(blockDim.x))

KERNEL(take, Take) { for (i64 c = blockIdx.y; c < a.count; c += gridDim.y) take_column(a, a.columns[c], FIRST, end, STEP); }
KERNEL(measure, Measure) { for (i64 k = FIRST; k < end; k += STEP) measure_list(a, k); }
KERNEL(spread, Spread) { for (i64 k = FIRST; k < end; k += STEP) a.target[k] = k + shift_of(a, list_of(a, k)); }
#else
#define KERNEL(name, Words) extern "C" void name(i64 begin, i64 end, const Words& a)

// So many positions stay in the cache while all columns are read at them.
constexpr i64 POSITIONS_AT_ONCE = 1 << 14;
KERNEL(take, Take) {
  for (; begin < end; begin += POSITIONS_AT_ONCE)
    for (i64 c = 0; c < a.count; ++c) take_column(a, a.columns[c], begin, end - begin < POSITIONS_AT_ONCE ? end : begin + POSITIONS_AT_ONCE, 1);
}
KERNEL(measure, Measure) { for (i64 k = begin; k < end; ++k) measure_list(a, k); }
KERNEL(spread, Spread) {
  i64* __restrict__ const target = a.target;
  for (i64 list = list_of(a, begin), k = begin; k < end; ++list) {
    const i64 stop = a.offsets[list + 1] < end ? a.offsets[list + 1] : end;
    if (stop == k) continue;
    const i64 shift = shift_of(a, list);
    // Eight at a time spares short lists a mispredicted branch. The next list overwrites what is too much.
    for (; k < stop && k + 8 <= end; k += 8) for (int j = 0; j < 8; ++j) target[k + j] = k + j + shift;
    for (; k < stop; ++k) target[k] = k + shift;
    k = stop;
  }
}
#endif
