// Enough of CUDA C++ for a host compiler to build distrag's kernels, and to run a block's threads as fibers.
// A thread runs until it waits for others, so code that counts on a warp's lockstep fails here.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS  // <cmath> would double the time to compile
#include <math.h>
#include <setjmp.h>
#include <ucontext.h>
#undef signbit
// Or all kernels in the process would share the static arrays of their inline functions.
#pragma GCC visibility push(hidden)
#define EXPORTED extern "C" __attribute__((visibility("default")))

#define __CUDACC__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ thread_local
#define asm(...)

struct Dimensions { unsigned x, y; };
thread_local Dimensions threadIdx, blockIdx, blockDim, gridDim;
thread_local unsigned long long shared_cells[1 << 15];

namespace host {
typedef unsigned long long Word;
enum Phase { RUNNABLE, IN_WARP, IN_BLOCK, ENDED };
enum Outcome { FINE, DEADLOCK, SHARED_OVERRUN };
constexpr int MOST_THREADS = 256, STACK_BYTES = 1 << 18;
constexpr unsigned char UNSET = 0xA5;

struct Thread { jmp_buf place; Phase phase; unsigned mask; Word offered, seen; };
thread_local Thread threads[MOST_THREADS];
thread_local jmp_buf scheduler;
thread_local void (*entry)(void**);
thread_local void** parameters;

// Unlike swapcontext, this makes no system call.
void jump(jmp_buf from, jmp_buf to) { if (!_setjmp(from)) _longjmp(to, 1); }

void wait(Phase phase, unsigned mask = 0, Word offered = 0) {
  Thread& self = threads[threadIdx.x];
  self.phase = phase, self.mask = mask, self.offered = offered;
  jump(self.place, scheduler);
}
void serve() { for (;; entry(parameters)) wait(ENDED); }

void make_thread(char* stack) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack, context.uc_stack.ss_size = STACK_BYTES, context.uc_link = nullptr;
  makecontext(&context, serve, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

template <class T> T exchange(unsigned mask, T value, int lane) {
  Word word = 0;
  __builtin_memcpy(&word, &value, sizeof(T));
  wait(IN_WARP, mask, word);
  __builtin_memcpy(&value, &threads[threadIdx.x / 32 * 32 + lane].seen, sizeof(T));
  return value;
}

// Lets the lanes of a mask go on, if all that have not ended wait with that mask.
bool release(Thread* warp, unsigned mask) {
  for (int k = 0; k < 32; ++k)
    if (mask >> k & 1 && warp[k].phase != ENDED && (warp[k].phase != IN_WARP || warp[k].mask != mask)) return false;
  for (int k = 0; k < 32; ++k)
    if (mask >> k & 1) warp[k].seen = warp[k].offered, warp[k].phase = warp[k].phase == ENDED ? ENDED : RUNNABLE;
  return true;
}

void run_warp(int first) {
  for (bool moved = true; moved;) {
    moved = false;
    for (int k = first; k < first + 32; ++k)
      if (threads[k].phase == RUNNABLE) threadIdx.x = k, jump(scheduler, threads[k].place);
    for (int k = first; k < first + 32; ++k) moved |= threads[k].phase == IN_WARP && release(threads + first, threads[k].mask);
  }
}

Outcome run_block(unsigned shared_bytes) {
  __builtin_memset(shared_cells, UNSET, sizeof(shared_cells));
  for (unsigned k = 0; k < blockDim.x; ++k) threads[k].phase = RUNNABLE;
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (unsigned first = 0; first < blockDim.x; first += 32) run_warp(first);
    for (unsigned k = 0; k < blockDim.x; ++k) {
      if (threads[k].phase == IN_WARP) return DEADLOCK;
      if (threads[k].phase == IN_BLOCK) threads[k].phase = RUNNABLE, waiting = true;
    }
  }
  const unsigned char* const rest = (unsigned char*)shared_cells + shared_bytes;
  return *rest == UNSET && !__builtin_memcmp(rest, rest + 1, sizeof(shared_cells) - shared_bytes - 1) ? FINE : SHARED_OVERRUN;
}

// Runs `count` of the grid's blocks, one after another.
int run_blocks(void (*function)(void**), void** given, int columns, int rows, int size, int shared_bytes, int first, int count) {
  entry = function, parameters = given, gridDim = {unsigned(columns), unsigned(rows)}, blockDim = {unsigned(size), 1};
  char* const stacks = (char*)__builtin_malloc(MOST_THREADS * STACK_BYTES);
  for (threadIdx.x = 0; threadIdx.x < size; ++threadIdx.x) make_thread(stacks + threadIdx.x * STACK_BYTES);
  Outcome outcome = FINE;
  for (int k = first; k < first + count && !outcome; ++k)
    blockIdx = {unsigned(k % columns), unsigned(k / columns)}, outcome = run_block(shared_bytes);
  __builtin_free(stacks);
  return outcome;
}

// Calls a kernel as the driver does, with the address of each parameter.
template <class... Done> void call(void (*)(), void (*kernel)(Done...), void**, Done... done) { kernel(done...); }
template <class Next, class... Rest, class Kernel, class... Done> void call(void (*)(Next, Rest...), Kernel kernel, void** given, Done... done) {
  call((void (*)(Rest...)) nullptr, kernel, given + 1, done..., *(Next*)*given);
}
}  // namespace host

#define LAUNCHER(kernel) EXPORTED int launch_##kernel(void** given, int columns, int rows, int size, int shared_bytes, int first, int count) \
  { return host::run_blocks([](void** p) { host::call(kernel, kernel, p); }, given, columns, rows, size, shared_bytes, first, count); }

void __syncthreads() { host::wait(host::IN_BLOCK); }
void __syncwarp(unsigned mask = ~0u) { host::wait(host::IN_WARP, mask); }
void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
template <class T> T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  return host::exchange(mask, value, threadIdx.x % 32 / width * width + lane % width);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, int step, int width = 32) {
  return host::exchange(mask, value, threadIdx.x % 32 - (threadIdx.x % width < step ? 0 : step));
}
template <class T> T __shfl_down_sync(unsigned mask, T value, int step, int width = 32) {
  return host::exchange(mask, value, threadIdx.x % 32 + (threadIdx.x % width + step < width ? step : 0));
}
unsigned __ballot_sync(unsigned mask, bool vote) {
  host::wait(host::IN_WARP, mask, vote);
  unsigned votes = 0;
  for (int k = 0; k < 32; ++k) votes |= unsigned(host::threads[threadIdx.x / 32 * 32 + k].seen != 0) << k;
  return votes & mask;
}

template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
template <class T, class Change> T atomically(T* cell, Change change) {
  T seen = *cell, next;
  do next = change(seen); while (!__atomic_compare_exchange(cell, &seen, &next, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
  return seen;
}
template <class T, class U> T atomicAdd(T* cell, U value) { return atomically(cell, [&](T old) { return old + value; }); }
template <class T> T atomicMax(T* cell, T value) { return atomically(cell, [&](T old) { return max(old, value); }); }
template <class T> T atomicCAS(T* cell, T expected, T value) { return atomically(cell, [&](T old) { return old == expected ? value : old; }); }

long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
int __ffs(unsigned x) { return __builtin_ffs(x); }
float __fmul_rn(float a, float b) { return a * b; }
double __dmul_rn(double a, double b) { return a * b; }
