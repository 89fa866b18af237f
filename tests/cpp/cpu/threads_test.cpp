// How tasks are dealt to the CPU's threads, and how their work ends early.
#include "cpu/threads.h"

#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <stdexcept>
#include <thread>
#include <vector>

#include "cpu/cpu.h"
#include "cpu/relief.h"

namespace tilewise::test {
namespace {

TEST(Cpu, AWorkersExceptionReachesTheCaller) {
  omp_set_num_threads(2);
  cpu::Progress never;
  const auto worker = [&](cpu::TaskQueue& queue) {
    if (queue.take() == 0) throw std::bad_alloc();
    queue.wait_for(never, 1);
  };
  EXPECT_THROW(cpu::run_workers(2, 2, cpu::Deal::kInTurn, worker), std::bad_alloc);
}

TEST(Cpu, AnInterruptEndsEveryThreadsWork) {
  omp_set_num_threads(2);
  cpu::set_interrupt_check([] { throw std::range_error("interrupted"); });
  const auto for_ever = [](cpu::TaskQueue& queue) {
    while (true) queue.checkpoint();
  };
  EXPECT_THROW(cpu::run_workers(2, 2, cpu::Deal::kInTurn, for_ever), std::range_error);
  cpu::set_interrupt_check(nullptr);
}

// Thread 0 splits its work, and holds on to its own part until thread 1 has begun the other.
void split_in_two(const std::function<void(cpu::TaskQueue&, int part)>& work) {
  omp_set_num_threads(2);
  cpu::Relief<int> relief;
  std::atomic<bool> is_taken = false;
  cpu::run_workers(2, 2, cpu::Deal::kInTurn, [&](cpu::TaskQueue& queue) {
    const auto run_part = [&](int part) {
      if (part == 1) is_taken = true;
      while (!is_taken) std::this_thread::yield();
      work(queue, part);
    };
    if (queue.take() == 0) relief.split(queue, 0, 1, run_part);
    relief.serve(queue, nullptr, run_part);
  });
}

TEST(Cpu, AnIdleThreadRelievesABusyOne) {
  std::atomic<int> runs[2] = {};
  split_in_two([&](cpu::TaskQueue& /*queue*/, int part) { ++runs[part]; });
  EXPECT_EQ(runs[0], 1);
  EXPECT_EQ(runs[1], 1);
  for (const int failing : {0, 1}) {
    const auto work = [failing](cpu::TaskQueue& queue, int part) {
      if (part == failing) throw std::bad_alloc();
      while (true) queue.checkpoint();
    };
    EXPECT_THROW(split_in_two(work), std::bad_alloc);
  }
}

TEST(Cpu, EveryTaskIsTakenOnce) {
  omp_set_num_threads(4);
  for (const auto deal : {cpu::Deal::kInRuns, cpu::Deal::kInTurn, cpu::Deal::kOnDemand}) {
    for (const int threads : {1, 3, 6}) {  // The last asks for more than it gets.
      for (int tasks = 0; tasks < 20; ++tasks) {
        std::vector<std::atomic<int>> takers(tasks);
        cpu::run_workers(threads, tasks, deal, [&](cpu::TaskQueue& queue) {
          while (const auto task = queue.take()) ++takers.at(*task);
        });
        EXPECT_EQ(std::count(takers.begin(), takers.end(), 1), tasks);
      }
    }
  }
}

}  // namespace
}  // namespace tilewise::test
