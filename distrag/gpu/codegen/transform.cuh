// The driver under cuda.compute's unary_transform: an item, and so a thread, for each row.
extern "C" __device__ void run(void* state, void* item, void*) {
  const State& s = *(const State*)state;
  const i64 row = s.context.begin + *(const i64*)item;
  admit(s, row, [&](i64) { run_row(s, row); });
}
