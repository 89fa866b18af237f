// Threads. They are OpenMP's, so that they share PyTorch's pool and obey its thread count.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <optional>

#include "rules/basics.h"

namespace tilewise::cpu {

// The most that a call from this thread would use.
int max_threads();

// How many threads repay their start, for this many multiply-adds.
int threads_for(double work);

// How tasks are dealt to threads. A thread does its own in order, and then helps with the others'.
// So the same call finds its data in the same caches, and a slow core holds nobody up.
enum class Deal {
  // Neighbours go to one thread: for tasks of one size.
  kInRuns,
  // Like cards: for tasks that shrink.
  kInTurn,
  // After the first round, from one pile: no task waits for one that a busy thread holds.
  kOnDemand,
};

// How far a task has come, for the task that follows it.
struct alignas(64) Progress {
  std::atomic<int> reached = -1;
};

// For a loop that waits on another thread. It spins at first, and then lets others have the core.
class Patience {
 public:
  void wait();

 private:
  i64 looks_ = 0;
};

// One thread's view of the tasks, which are the numbers from 0 up to a count.
class TaskQueue {
 public:
  struct Shared;
  TaskQueue(Shared& shared, int thread, int threads);

  int threads() const { return threads_; }
  std::optional<i64> take();
  // What take() is likely to give next.
  std::optional<i64> peek() const;
  // Gives up if any thread has thrown: the call's results are void then.
  void wait_for(const Progress& progress, int value) const;
  // For the pauses in a long task. Throws if the call is interrupted, or another thread has thrown.
  // An interrupt check can run any code, so `resume`, if given, sets up the processor again.
  void checkpoint(void (*resume)() = nullptr);
  // Stops the other threads early, for one that is about to throw.
  void abandon();

 private:
  std::optional<i64> dealt(int thread, i64 place) const;

  Shared& shared_;
  int thread_;
  int threads_;
  int emptied_ = 0;  // Hands, from its own on.
  bool started_ = false;
  u32 checkpoints_ = 0;
  std::optional<std::chrono::steady_clock::time_point> next_check_;
};

// Runs `worker` on up to `threads` threads, to do `tasks` tasks, and then rethrows the first
// exception of any. All of them round to nearest, whatever modes the caller has set.
void run_workers(int threads, i64 tasks, Deal deal, const std::function<void(TaskQueue&)>& worker);

}  // namespace tilewise::cpu
