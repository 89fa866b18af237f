// Threads that have run out of tasks take over halves of the others', in mid-course. So tasks can
// be large, and still end together when some cores are slow.
#pragma once

#include <atomic>
#include <memory>

#include "cpu/threads.h"

namespace tilewise::cpu {

template <class Part>
class Relief {
 public:
  bool is_on_hand() const {
    return idle_.load(std::memory_order_relaxed) > 0 &&
           offer_.load(std::memory_order_relaxed) == nullptr;
  }

  // Calls run(own), and run(other) unless an idle thread takes that. Both have ended when it
  // returns or throws, so `other` may lie in this thread's memory.
  template <class Run>
  void split(TaskQueue& queue, const Part& own, const Part& other, Run run) {
    Offer offer{other};
    Offer* none = nullptr;
    const bool is_offered = offer_.compare_exchange_strong(none, &offer);
    try {
      run(own);
    } catch (...) {
      queue.abandon();
      if (is_offered) take_back(offer);
      throw;
    }
    if (!is_offered || take_back(offer)) run(other);
  }

  // Calls run(part) for what it is offered, until all threads are idle.
  template <class Run>
  void serve(TaskQueue& queue, void (*resume)(), Run run) {
    ++idle_;
    for (Patience patience; idle_ < queue.threads(); patience.wait()) {
      queue.checkpoint(resume);
      Offer* const offer = offer_ != nullptr ? offer_.exchange(nullptr) : nullptr;
      if (offer == nullptr) continue;
      const std::unique_ptr<Offer, End> ends(offer);
      --idle_;
      run(offer->part);
      ++idle_;
    }
  }

 private:
  struct Offer {
    const Part& part;
    std::atomic<bool> has_ended = false;
  };
  struct End {
    void operator()(Offer* offer) const { offer->has_ended = true; }
  };

  // If it is too late for that, this waits for the part's end.
  bool take_back(Offer& offer) {
    if (Offer* own = &offer; offer_.compare_exchange_strong(own, nullptr)) return true;
    for (Patience patience; !offer.has_ended;) patience.wait();
    return false;
  }

  alignas(64) std::atomic<int> idle_ = 0;
  std::atomic<Offer*> offer_ = nullptr;
};

}  // namespace tilewise::cpu
