// Decodes one basket of a TTree or one page of an RNTuple, on either device. A team of threads shares the block.
// Nothing in a block is trusted: every position is checked before it is used. blocks.py declares `Block`.
#ifdef __CUDACC__
// The team on a GPU.
struct Threads {
  FN i64 rank() const { return threadIdx.x; }
  FN i64 size() const { return 256; }
  FN void wait() const { __syncthreads(); }

  FN void add(i64& total, u64 value) const {
    for (int step = 16; step; step >>= 1) value += __shfl_down_sync(~0u, value, step);
    if (threadIdx.x % 32 == 0) atomicAdd((u64*)&total, value);
  }

  FN u64 sum_before(u64 value) const {
    __shared__ u64 values[256];
    values[threadIdx.x] = value;
    __syncthreads();
    u64 sum = 0;
    for (int k = 0; k < threadIdx.x; ++k) sum += values[k];
    return sum;
  }
};
#endif

template <class T> FN T fetch(const u8* p) {
  T value = 0;
#ifdef __CUDACC__
  if (u64(p) % sizeof(T) == 0) return *(const T*)p;
  for (int k = 0; k < sizeof(T); ++k) value |= T(p[k]) << 8 * k;
#else
  __builtin_memcpy(&value, p, sizeof(T));
#endif
  return value;
}

FN u8 swapped(u8 x) { return x; }
#ifdef __CUDACC__
FN u16 swapped(u16 x) { return x << 8 | x >> 8; }
FN u32 swapped(u32 x) { return __byte_perm(x, 0, 0x123); }
FN u64 swapped(u64 x) { return u64(swapped(u32(x))) << 32 | swapped(u32(x >> 32)); }
#else
FN u16 swapped(u16 x) { return __builtin_bswap16(x); }
FN u32 swapped(u32 x) { return __builtin_bswap32(x); }
FN u64 swapped(u64 x) { return __builtin_bswap64(x); }
#endif
template <class T> FN T big_endian(const u8* p) { return swapped(fetch<T>(p)); }

FN void put_big_endian(u8* p, u32 value) {
#ifdef __CUDACC__
  if (u64(p) % 4 == 0) *(u32*)p = swapped(value);
  else for (int k = 0; k < 4; ++k) p[k] = value >> (24 - 8 * k);
#else
  value = swapped(value);
  __builtin_memcpy(p, &value, 4);
#endif
}

template <class T> FN void swap_values(T* __restrict__ out, const u8* __restrict__ raw, i64 count, i64 from, i64 step) {
  for (i64 k = from; k < count; k += step) out[k] = big_endian<T>(raw + k * sizeof(T));
}

// A basket of lists holds the entries, each after `header` bytes, and then a table of where they start.
// The fingerprint of the wanted rows' lengths tells whether two branches can share their offsets.
template <class T, bool in_numbers, class Team> FN void decode_lists(Block& shared, const u8* raw, u8* arena, Team team) {
  const Block b = shared;
  const u8* table = raw + b.border + 4;
  const u32 item = in_numbers ? sizeof(T) : b.item, total = b.border - b.header * b.entries;
  const auto bytes_before = [&](i64 e) -> u32 {
    return e == b.entries ? total : big_endian<u32>(table + 4 * e) - u32(b.key + b.header * e);
  };
  T* const values = (T*)(arena + b.values);
  i64* const offsets = (i64*)(arena + b.offsets);
  u64 fingerprint = 0;
  if (b.entries && big_endian<u64>(table - 4) == u64(b.entries + 1) << 32) {  // kGenerateOffsetMap: a zero, then sizes
    shared.status = IRREGULAR;
    return;
  }
  bool bad = b.entries && bytes_before(0);
  for (i64 e = team.rank(); e < b.entries; e += team.size()) {
    const u32 start = bytes_before(e), stop = bytes_before(e + 1);
    const bool is_valid = start <= stop && stop <= total && start % item == 0;
    bad |= !is_valid;
    const u64 row = b.row + e, mixed = (row + 1) * 0x9e3779b97f4a7c15ull;
    fingerprint += row < u64(b.rows) ? (mixed ^ mixed >> 29) * ((stop - start) / item) : 0;
    if (b.offsets >= 0) offsets[e + 1] = b.base + stop / item;
    if (b.header && b.values >= 0 && is_valid)
      swap_values(values + start / sizeof(T), raw + start + b.header * (e + 1), (stop - start) / sizeof(T), 0, 1);
  }
  if (!b.header && b.values >= 0) swap_values(values, raw, total / sizeof(T), team.rank(), team.size());
  if (bad) shared.status = BAD_OFFSETS;
  team.add(shared.fingerprint, fingerprint);
  if (team.rank() == 0) {
    if (b.offsets >= 0 && b.row <= 0) offsets[0] = b.base;
    shared.first = b.base + bytes_before(b.row < 0 ? -b.row : 0) / item;
    shared.last = b.base + bytes_before(b.rows - b.row < b.entries ? b.rows - b.row : b.entries) / item;
  }
}

// Writes a basket's table as its counter has it, all but the last word. Whatever the counts are, it stays in bounds.
template <class Count, class Team> FN void write_table(const Block& b, u8* table, const Count* counts, Team team) {
  const u32 entries = b.entries, item = b.item, header = b.header, share = (entries + team.size() - 1) / team.size();
  const u32 from = share * team.rank(), to = from + share < entries ? from + share : entries;
  u32 own = 0;
  if (team.size() > 1)
    for (u32 e = from; e < to; ++e) own += header + item * counts[e];
  u32 start = b.key + team.sum_before(own);
  for (u32 e = from; e < to; ++e) put_big_endian(table + 4 + 4 * e, start), start += header + item * counts[e];
  if (team.rank() == 0) put_big_endian(table, entries + 1);
  team.wait();
}

template <class Team> FN void rebuild_table(const Block& b, u8* raw, const u8* arena, Team team) {
  const u8* const counts = arena + b.counts;
  if (b.count_width == 1) write_table(b, raw + b.border, counts, team);
  else if (b.count_width == 2) write_table(b, raw + b.border, (const u16*)counts, team);
  else if (b.count_width == 4) write_table(b, raw + b.border, (const u32*)counts, team);
  else write_table(b, raw + b.border, (const u64*)counts, team);
}

// A split page holds all first bytes, then all second ones, and so on.
template <class T> FN T unsplit(const u8* raw, i64 count, i64 k) {
  T value = 0;
  for (int plane = 0; plane < sizeof(T); ++plane) value |= T(raw[plane * count + k]) << 8 * plane;
  return value;
}

// An index holds where each list ends, counted from the cluster's start; if split, as steps from the one before.
// `rows` is the number of items in the cluster.
template <class T, class Team> FN void decode_index(Block& shared, const u8* raw, u8* arena, Team team) {
  const Block b = shared;
  i64* const ends = (i64*)(arena + b.values);
  const i64 share = (b.entries + team.size() - 1) / team.size(), from = share * team.rank();
  const i64 to = from + share < b.entries ? from + share : b.entries;
  u64 end = 0;
  if (b.encoding == SPLIT_INDEX) {
    if (team.size() > 1)
      for (i64 k = from; k < to; ++k) end += unsplit<T>(raw, b.entries, k);
    end = team.sum_before(end);
  } else if (from && from < to) {
    end = fetch<T>(raw + (from - 1) * sizeof(T));
  }
  bool bad = false;
  for (i64 k = from; k < to; ++k) {
    const u64 next = b.encoding == INDEX ? fetch<T>(raw + k * sizeof(T)) : end + unsplit<T>(raw, b.entries, k);
    bad |= next < end || next > u64(b.rows);
    ends[k] = b.base + (end = next);
    if (k == 0) shared.first = b.base + end;
  }
  if (from < to && to == b.entries) shared.last = b.base + end;
  if (bad) shared.status = BAD_OFFSETS;
}

template <class T, class Team> FN void decode_as(Block& b, const u8* __restrict__ raw, u8* arena, Team team) {
  T* __restrict__ const out = (T*)(arena + b.values);
  const i64 count = b.entries, from = team.rank(), step = team.size();
  switch (b.encoding) {
    case BASKET: return swap_values(out, raw, b.border / sizeof(T), from, step);
    case BASKET_OF_LISTS:
      return b.item == sizeof(T) ? decode_lists<T, true>(b, raw, arena, team) : decode_lists<T, false>(b, raw, arena, team);
    case PLAIN:
      for (i64 k = from; k < count; k += step) out[k] = fetch<T>(raw + k * sizeof(T));
      return;
    case SPLIT:
      for (i64 k = from; k < count; k += step) out[k] = unsplit<T>(raw, count, k);
      return;
    case ZIGZAG:
      for (i64 k = from; k < count; k += step) {
        const T value = unsplit<T>(raw, count, k);
        out[k] = value >> 1 ^ -(value & 1);
      }
      return;
    case BITS:
      for (i64 k = from; k < count; k += step) out[k] = raw[k >> 3] >> (k & 7) & 1;
      return;
    default: return decode_index<T>(b, raw, arena, team);
  }
}

template <class Team> FN void decode(Block& b, const u8* raw, u8* arena, Team team) {
  if (b.width == 1) decode_as<u8>(b, raw, arena, team);
  else if (b.width == 2) decode_as<u16>(b, raw, arena, team);
  else if (b.width == 4) decode_as<u32>(b, raw, arena, team);
  else decode_as<u64>(b, raw, arena, team);
}
