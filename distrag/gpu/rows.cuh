// The driver under cuda.compute's unary_transform: a thread for each row.
// A row with a long list is left for a team, while the work list has room.
extern "C" __device__ void run(void* state, void* item, void*) {
#ifdef STATE_IN_MEMORY
  const State& s = **(const State**)state;
#else
  const State& s = *(const State*)state;
#endif
  const i64 row = s.context.begin + *(const i64*)item, longest = longest_list(s, row);
  if (longest > 0 && longest > s.context.long_list) {
    const int giant = longest > s.context.giant_list;
    const u64 place = atomicAdd(&s.context.status->deferred[giant], 1ull);
    if (place < s.context.deferred_size) {
      s.context.deferred[giant * s.context.deferred_size + place] = row;
      return;
    }
  }
  run_row(s, row);
}
