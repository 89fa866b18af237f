// Threads. They are OpenMP's, so that they share PyTorch's pool and obey its thread count.
#pragma once

#include <atomic>
#include <functional>
#include <limits>
#include <optional>
#include <utility>

#include "rules/basics.h"

namespace tilewise::cpu {

// The most that a call from this thread would use.
int max_threads();

// How many threads repay their start, for this many multiply-adds.
int threads_for(double work);

// Hands out the numbers from 0 up to a count, in order, to whichever thread asks next.
class TaskQueue {
 public:
  TaskQueue(i64 count, int threads) : count_(count), threads_(threads) {}

  std::optional<i64> take() {
    const i64 task = next_.fetch_add(1, std::memory_order_relaxed);
    return task < count_ ? std::optional(task) : std::nullopt;
  }

  // For a thread that is still busy. It gets none of the last tasks, which an idle one may want.
  std::optional<i64> take_early() {
    return next_.load(std::memory_order_relaxed) + (threads_ - 1) < count_ ? take() : std::nullopt;
  }

 private:
  i64 count_;
  int threads_;
  alignas(64) std::atomic<i64> next_ = 0;
};

// One thread's tasks. It may look one ahead, to fetch that task's inputs.
template <class Schedule>
class TaskStream {
 public:
  using Task = typename Schedule::Task;

  TaskStream(TaskQueue& queue, const Schedule& schedule) : queue_(queue), schedule_(schedule) {}

  std::optional<Task> take() { return next_ ? std::exchange(next_, {}) : find(queue_.take()); }
  const std::optional<Task>& peek() {
    if (!next_) next_ = find(queue_.take_early());
    return next_;
  }

 private:
  std::optional<Task> find(std::optional<i64> index) const {
    return index ? std::optional(schedule_.task(*index)) : std::nullopt;
  }

  TaskQueue& queue_;
  const Schedule& schedule_;
  std::optional<Task> next_;
};

// Runs `worker` on up to `threads` threads, to empty a queue of `tasks`, and then rethrows the
// first exception of any. All of them round to nearest, whatever modes the caller has set.
void run_workers(int threads, i64 tasks, const std::function<void(TaskQueue&)>& worker);

// A number that only falls, by which one task tells another how far it has come.
class alignas(64) Countdown {
 public:
  void lower_to(int value) { value_.store(value, std::memory_order_release); }
  void wait_until(int value) const;

 private:
  std::atomic<int> value_ = std::numeric_limits<int>::max();
};

}  // namespace tilewise::cpu
