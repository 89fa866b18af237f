#include "cpu/threads.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <exception>
#include <thread>

#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace tilewise::cpu {
namespace {

// OpenMP keeps a pool for each thread that has used it. After a fork the pool's threads are gone,
// and the thread that forked would wait for them for ever.
thread_local bool lost_its_pool = false;
[[maybe_unused]] const int kWatchForks =
    pthread_atfork(nullptr, nullptr, [] { lost_its_pool = true; });

// On x86, results too small to be normal also become zero: each would cost some hundred cycles,
// and the far tail of a softmax is full of them.
class FloatingPointModes {
 public:
  FloatingPointModes(const FloatingPointModes&) = delete;
  FloatingPointModes& operator=(const FloatingPointModes&) = delete;
#ifdef __x86_64__
  FloatingPointModes() { _mm_setcsr(_MM_MASK_MASK | _MM_ROUND_NEAREST | _MM_FLUSH_ZERO_ON); }
  ~FloatingPointModes() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#else
  FloatingPointModes() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~FloatingPointModes() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_ = {};
#endif
};

}  // namespace

int max_threads() { return omp_in_parallel() != 0 ? 1 : omp_get_max_threads(); }

int threads_for(double work) {
  const double work_per_thread = lost_its_pool ? 2e7 : 2e5;
  return static_cast<int>(std::clamp<double>(work / work_per_thread, 1, max_threads()));
}

void run_workers(int threads, i64 tasks, const std::function<void(TaskQueue&)>& worker) {
  if (tasks == 0) return;
  const auto wanted = static_cast<int>(lesser<i64>(threads, tasks));
  TaskQueue queue(tasks, wanted);
  std::exception_ptr failure;
  std::atomic_flag failed;
  const auto work = [&]() noexcept {
    const FloatingPointModes modes;
    try {
      worker(queue);
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  };

  // The team is always the whole pool: OpenMP ends the threads that a smaller one leaves out.

  const auto run_team = [&, team = lost_its_pool ? wanted : max_threads()] {
#pragma omp parallel num_threads(team)
    if (omp_get_thread_num() < wanted) work();
  };
  if (wanted == 1) {
    work();
  } else if (lost_its_pool) {
    std::thread(run_team).join();
  } else {
    run_team();
  }
  if (failure) std::rethrow_exception(failure);
}

void Countdown::wait_until(int value) const {
  while (value_.load(std::memory_order_acquire) > value) std::this_thread::yield();
}

}  // namespace tilewise::cpu
