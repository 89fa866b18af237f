#include "cpu/threads.h"

#include <omp.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <exception>
#include <fstream>
#include <latch>
#include <sstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "cpu/cpu.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace tilewise::cpu {
namespace {

// Whether this is the first thread of a process that has been forked, and has run no exec since.
bool came_from_fork() {
  constexpr int kFieldsBeforeFlags = 6;  // After the name, which may itself hold ") ". See proc(5).
  constexpr u64 kForkedWithNoExec = 0x40;
  if (syscall(SYS_gettid) != getpid()) return false;
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  for (int i = 0; i < kFieldsBeforeFlags; ++i) fields >> status;
  u64 flags = 0;
  fields >> flags;
  return (flags & kForkedWithNoExec) != 0;
}

thread_local bool has_forked = false;
[[maybe_unused]] const int kWatchForks =
    pthread_atfork(nullptr, nullptr, [] { has_forked = true; });

// OpenMP keeps a pool for each thread that has used it. After a fork the pool's threads are gone,
// and the thread that forked would wait for them for ever. The pool may be another library's, from
// before this one was loaded and could watch for forks.
bool lost_its_pool() {
  thread_local const bool kForkedEarlier = came_from_fork();
  return has_forked || kForkedEarlier;
}

// On x86, results too small to be normal also become zero: each would cost some hundred cycles,
// and the far tail of a softmax is full of them.
#ifdef __x86_64__
using Modes = unsigned;
Modes current_modes() { return _mm_getcsr(); }
void set_modes(Modes modes) { _mm_setcsr(modes); }
void set_own_modes() { set_modes(_MM_MASK_MASK | _MM_ROUND_NEAREST | _MM_FLUSH_ZERO_ON); }
#else
using Modes = std::fenv_t;
Modes current_modes() {
  Modes modes;
  std::fegetenv(&modes);
  return modes;
}
void set_modes(const Modes& modes) { std::fesetenv(&modes); }
void set_own_modes() { std::fesetenv(FE_DFL_ENV); }
#endif

std::atomic<void (*)()> interrupt_check = nullptr;

// Ends a thread's work once another's has failed. The caller gets the other's exception.
struct Abandoned : std::exception {};

// Runs work(thread, team) on the caller's thread and as many new ones as the system grants, up to a
// team of `size`. Gives the size that it came to.
int run_on_new_threads(int size, const std::function<void(int, int)>& work) {
  int team = 1;
  std::latch complete(1);
  std::vector<std::jthread> threads;
  threads.reserve(size - 1);
  try {
    for (; team < size; ++team) {
      threads.emplace_back([&, thread = team] {
        complete.wait();
        work(thread, team);
      });
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): fewer threads do the work.
  }
  complete.count_down();
  work(0, team);
  return team;
}

// The team is always the whole pool: OpenMP ends the threads that a smaller one leaves out.
//
// It also ends the process if it cannot start a thread. So the pool is started only after a call
// has run on that many threads of its own.
void run_on_pool(const std::function<void(int, int)>& work) {
  thread_local int granted = 1;
  const int size = max_threads();
  const bool is_trial = granted < size;
  if (is_trial) {
    if (run_on_new_threads(size, work) < size) return;
    granted = size;
  }
#pragma omp parallel num_threads(size)
  if (!is_trial) work(omp_get_thread_num(), omp_get_num_threads());
}

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

int max_threads() { return omp_in_parallel() != 0 ? 1 : omp_get_max_threads(); }

int threads_for(double work) {
  const double work_per_thread = lost_its_pool() ? 2e7 : 2e5;
  return static_cast<int>(std::clamp<double>(work / work_per_thread, 1, max_threads()));
}

void Patience::wait() {
  constexpr int kLooksBeforeYielding = 1 << 14;
  if (++looks_ > kLooksBeforeYielding) std::this_thread::yield();
}

struct TaskQueue::Shared {
  // A hand's first task is always its owner's, so a short call touches no counter.
  struct alignas(64) Hand {
    std::atomic<i64> next = 1;
  };

  i64 tasks;
  Deal deal;
  std::vector<Hand> hands;
  Modes callers_modes = current_modes();
  std::atomic<bool> failed = false;
};

TaskQueue::TaskQueue(Shared& shared, int thread, int threads)
    : shared_(shared), thread_(thread), threads_(threads) {}

std::optional<i64> TaskQueue::dealt(int thread, i64 place) const {
  const i64 tasks = shared_.tasks;
  if (shared_.deal == Deal::kInRuns) {
    const i64 task = tasks * thread / threads_ + place;
    return task < tasks * (thread + 1) / threads_ ? std::optional(task) : std::nullopt;
  }
  const i64 task = place * threads_ + thread;
  return task < tasks ? std::optional(task) : std::nullopt;
}

std::optional<i64> TaskQueue::take() {
  if (!std::exchange(started_, true)) return dealt(thread_, 0);
  if (shared_.tasks == threads_ || shared_.failed) return {};
  if (shared_.deal == Deal::kOnDemand) {
    const i64 task = threads_ - 1 + shared_.hands[0].next.fetch_add(1, std::memory_order_relaxed);
    return task < shared_.tasks ? std::optional(task) : std::nullopt;
  }
  for (; emptied_ < threads_; ++emptied_) {
    const int owner = (thread_ + emptied_) % threads_;
    std::atomic<i64>& next = shared_.hands[owner].next;
    if (!dealt(owner, next.load(std::memory_order_relaxed))) continue;
    if (const auto task = dealt(owner, next.fetch_add(1, std::memory_order_relaxed))) return task;
  }
  return {};
}

std::optional<i64> TaskQueue::peek() const {
  if (shared_.deal == Deal::kOnDemand) return {};
  return dealt(thread_, shared_.hands[thread_].next.load(std::memory_order_relaxed));
}

void TaskQueue::wait_for(const Progress& progress, int value) const {
  Patience patience;
  while (progress.reached.load(std::memory_order_acquire) < value && !shared_.failed)
    patience.wait();
}

void TaskQueue::abandon() { shared_.failed = true; }

void TaskQueue::checkpoint(void (*resume)()) {
  constexpr u32 kCheckpointsPerLook = 16;
  constexpr std::chrono::milliseconds kPeriod(50);
  if (++checkpoints_ % kCheckpointsPerLook != 0) return;
  if (shared_.failed) throw Abandoned();
  const auto check = interrupt_check.load();
  if (thread_ != 0 || check == nullptr) return;
  const auto now = std::chrono::steady_clock::now();
  if (!next_check_) next_check_ = now + kPeriod;
  if (now < *next_check_) return;
  set_modes(shared_.callers_modes);
  check();
  set_own_modes();
  if (resume != nullptr) resume();
  next_check_ = std::chrono::steady_clock::now() + kPeriod;
}

void run_workers(int threads, i64 tasks, Deal deal, const std::function<void(TaskQueue&)>& worker) {
  if (tasks == 0) return;
  const auto wanted = static_cast<int>(lesser<i64>(threads, tasks));
  TaskQueue::Shared shared{tasks, deal, std::vector<TaskQueue::Shared::Hand>(wanted)};
  std::exception_ptr failure;
  std::atomic_flag has_failure;
  const auto work = [&](int thread, int team) noexcept {
    if (thread >= wanted) return;
    const Modes modes = current_modes();
    set_own_modes();
    try {
      TaskQueue queue(shared, thread, lesser(wanted, team));
      worker(queue);
    } catch (const Abandoned&) {  // NOLINT(bugprone-empty-catch): another thread has the cause.
    } catch (...) {
      if (!has_failure.test_and_set()) failure = std::current_exception();
      shared.failed = true;
    }
    set_modes(modes);
  };

  if (wanted == 1) {
    work(0, 1);
  } else if (lost_its_pool()) {
    run_on_new_threads(wanted, std::cref(work));
  } else {
    run_on_pool(std::cref(work));
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tilewise::cpu
