// The scheduler behind cuda/runtime.cuh. Compiled without sanitizers, which mistrust stack
// switches.
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "cuda/runtime.cuh"

Index threadIdx, blockIdx, gridDim;

namespace {

using reject_ops::cuda::kLargestCluster;
constexpr unsigned kMostThreads = 512, kWarp = 32, kStackBytes = 1 << 16;

enum class State { kReady, kAtShuffle, kAtBarrier, kAtCluster, kDone };
using Context = void* [5];

struct Block {
  Context fibers[kMostThreads];
  State states[kMostThreads];
};

Context scheduler;
Block cluster[kLargestCluster], *block;
std::function<void()> body;

// swapcontext makes a system call each time, so it only starts the fibers.
__attribute__((noinline)) void jump(Context to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) void transfer(Context from, Context to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void wait(State state) {
  block->states[threadIdx.x] = state;
  transfer(block->fibers[threadIdx.x], scheduler);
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

bool all_are(unsigned begin, unsigned end, State state) {
  return std::count(block->states + begin, block->states + end, state) == end - begin;
}

bool release(unsigned begin, unsigned end, State waiting) {
  if (!all_are(begin, end, waiting)) return false;
  std::fill(block->states + begin, block->states + end, State::kReady);
  return true;
}

// Each warp runs as far ahead as it may, which is the worst case for a missing barrier.
void run_block(unsigned threads) {
  do {
    for (unsigned warp = 0; warp < threads; warp += kWarp) {
      do {
        for (threadIdx.x = warp; threadIdx.x < warp + kWarp; ++threadIdx.x) {
          transfer(scheduler, block->fibers[threadIdx.x]);
        }
      } while (release(warp, warp + kWarp, State::kAtShuffle));
    }
  } while (release(0, threads, State::kAtBarrier));
}

// And so does each block of a cluster.
void run_cluster(unsigned first, unsigned size, unsigned threads) {
  for (unsigned done = 0; done < size;) {
    unsigned waiting = 0;
    for (block = cluster; block < cluster + size; ++block) {
      blockIdx.y = first + unsigned(block - cluster);
      run_block(threads);
      done += all_are(0, threads, State::kDone);
      waiting += all_are(0, threads, State::kAtCluster);
    }
    if (done != size && waiting != size) {
      std::fputs("threads diverged at a shuffle or a barrier\n", stderr);
      std::abort();
    }
  }
}

}  // namespace

void __syncthreads() { wait(State::kAtBarrier); }
void sync_warp() { wait(State::kAtShuffle); }
void sync_cluster() { wait(State::kAtCluster); }

void run_grid(unsigned blocks_x, unsigned blocks_y, unsigned threads, bool clustered,
              std::function<void()> kernel) {
  const unsigned size = clustered ? blocks_y : 1;
  if (!blocks_x || !blocks_y || blocks_y > 65535 || size > kLargestCluster ||
      threads > kMostThreads || threads % kWarp) {
    throw std::invalid_argument("invalid launch shape");
  }
  for (block = cluster; !body && block < cluster + kLargestCluster; ++block) {
    for (threadIdx.x = 0; threadIdx.x < kMostThreads; ++threadIdx.x) start_fiber();
  }
  body = std::move(kernel);
  gridDim = {blocks_x, blocks_y};
  for (unsigned first = 0; first < blocks_y; first += size) {
    for (blockIdx.x = 0; blockIdx.x < blocks_x; ++blockIdx.x) run_cluster(first, size, threads);
  }
}
