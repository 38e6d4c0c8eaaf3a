// Threads come from the OpenMP runtime that PyTorch has loaded, and the build links none. A second
// runtime would compete for the cores, and on macOS abort the process.
#pragma once

namespace reject_ops::cpu {

// GCC's entry points, which LLVM's and Intel's runtimes export too. Null without a runtime.
struct OpenMp {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread)();
  int (*team_size)();
};

inline OpenMp openmp{};

// Calls `body(thread, team_size)` on each thread of a team of at most `threads`.
template <class Body>
void on_team(int threads, Body body) {
  if (threads <= 1 || !openmp.parallel) return body(0, 1);
  auto run = [](void* data) { (*static_cast<Body*>(data))(openmp.thread(), openmp.team_size()); };
  openmp.parallel(run, &body, threads, 0);
}

}  // namespace reject_ops::cpu
