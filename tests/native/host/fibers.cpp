// The scheduler behind cuda/runtime.cuh. Compiled without sanitizers, which mistrust stack
// switches.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "cuda/runtime.cuh"

Index threadIdx, blockIdx, gridDim;

namespace {

constexpr unsigned kMostThreads = 256, kWarp = 32, kStackBytes = 1 << 17;

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };
using Context = void* [5];

Context scheduler, fibers[kMostThreads];
State states[kMostThreads];
std::function<void()> body;

// swapcontext makes a system call each time, so it only starts the fibers.
__attribute__((noinline)) void jump(Context to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) void transfer(Context from, Context to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void wait(State state) {
  states[threadIdx.x] = state;
  transfer(fibers[threadIdx.x], scheduler);
}

void fiber_main() {
  for (;;) {
    wait(State::kDone);
    body();
  }
}

__attribute__((noinline)) void start_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

bool release(unsigned begin, unsigned end, State waiting) {
  for (unsigned t = begin; t < end; ++t) {
    if (states[t] != waiting) return false;
  }
  for (unsigned t = begin; t < end; ++t) states[t] = State::kReady;
  return true;
}

// Each warp runs as far ahead as it may, which is the worst case for a missing barrier.
void run_block(unsigned threads) {
  for (unsigned t = 0; t < threads; ++t) states[t] = State::kReady;
  do {
    for (unsigned warp = 0; warp < threads; warp += kWarp) {
      do {
        for (threadIdx.x = warp; threadIdx.x < warp + kWarp; ++threadIdx.x) {
          transfer(scheduler, fibers[threadIdx.x]);
        }
      } while (release(warp, warp + kWarp, State::kAtShuffle));
    }
  } while (release(0, threads, State::kAtBarrier));
  if (!release(0, threads, State::kDone)) {
    std::fputs("threads diverged at a shuffle or a barrier\n", stderr);
    std::abort();
  }
}

}  // namespace

void __syncthreads() { wait(State::kAtBarrier); }
void sync_warp() { wait(State::kAtShuffle); }

void run_grid(unsigned blocks_x, unsigned blocks_y, unsigned threads,
              std::function<void()> kernel) {
  if (!blocks_x || !blocks_y || blocks_y > 65535 || threads > kMostThreads || threads % kWarp) {
    throw std::invalid_argument("invalid launch shape");
  }
  if (!body) {
    for (threadIdx.x = 0; threadIdx.x < kMostThreads; ++threadIdx.x) start_fiber();
  }
  body = std::move(kernel);
  gridDim = {blocks_x, blocks_y};
  for (blockIdx.y = 0; blockIdx.y < blocks_y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < blocks_x; ++blockIdx.x) run_block(threads);
  }
}
