// The driver under cuda.compute's segmented_reduce. An index has the row in its upper half, and the place in its lower.
extern "C" __device__ void item(void* state, void* index, void* totals) {
  const u64 both = *(const u64*)index;
  *(Totals*)totals = of_item(*(const State*)state, both >> 32, u32(both));
}

// Starts are counted from zero, and stops from 2^32.
extern "C" __device__ void edge(void* state, void* number, void* index) {
  const u64 both = *(const u64*)number, row = u32(both);
  *(u64*)index = row << 32 | edge_of(*(const State*)state, row, both >> 32);
}

extern "C" __device__ void combine(void* a, void* b, void* totals) { *(Totals*)totals = combined(*(Totals*)a, *(Totals*)b); }
