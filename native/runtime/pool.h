// A pool of pinned threads that takes turns on its cores with the pools of other processes.
#pragma once

#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "runtime/futex.h"

namespace expertmesh {

constexpr int kMostCpus = 1024;

// The part of a pool that its peers see. It lives in shared memory, and starts as zeros.
struct Doors {
  enum State : uint32_t { kAbsent, kAsleep, kAwake };
  struct alignas(64) Door {
    Word word;
  };
  Door bell;                // counts calls to this pool's process; its main thread sleeps on it
  Door heartbeat;           // counts tasks, which tells a long job from a hung process
  Door helpers[kMostCpus];  // by CPU: the State of the helper pinned there
};

// The caller of `run` is thread 0, and should be pinned to cpus[0]. Each thread works through its own run of
// a job's tasks, then takes from the ends of the others'. A job never waits for a helper that has taken no
// task, so a late or sleeping helper costs only speed.
class Pool {
 public:
  // An idle helper spins for `patience` before it sleeps.
  Pool(std::vector<int> cpus, Doors& doors, std::chrono::nanoseconds patience);
  ~Pool();

  int threads() const { return int(cpus_.size()); }
  Doors& doors() const { return doors_; }

  // Calls body(task, thread) for each task below `tasks`, and returns when all are done. It must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    run(tasks, &body,
        [](const void* body, int task, int thread) { (*static_cast<const Body*>(body))(task, thread); });
  }

  // Gives up the cores: each helper wakes a peer's helper on its own core, if there is one, and sleeps.
  // That costs a context switch, where a wake from another core costs an interrupt to an idle one.
  void hand_over(std::span<Doors* const> peers);
  // Says that a peer is handing over, so the next job need not wake the helpers at once.
  void expect_handover() { handover_expected_ = true; }

 private:
  using Call = void (*)(const void* body, int task, int thread);
  struct alignas(8) Range {
    int begin, end;
  };
  struct alignas(64) Lane {
    std::atomic<Range> unclaimed{};
    std::atomic<Word*> twin{nullptr};  // the door to open before sleeping
    std::thread thread;                // none for thread 0

    bool has_work() const;
    int claim(bool first);  // returns -1 if nothing is left
  };

  void run(int tasks, const void* body, Call call);
  void work(int thread, bool wake_after_first = false);
  void help(int thread);
  void wake_helpers();
  Word& door(int thread) const { return doors_.helpers[cpus_[thread]].word; }

  const pid_t owner_ = getpid();
  const std::vector<int> cpus_;
  Doors& doors_;
  const std::chrono::nanoseconds patience_;
  std::vector<Lane> lanes_;  // by thread
  std::atomic<bool> stopping_{false};
  bool handover_expected_ = false;

  // The job. Its plain fields are read only by a thread that holds one of its tasks.
  alignas(64) std::atomic<int> unfinished_{0};
  const void* body_ = nullptr;
  Call call_ = nullptr;
};

}  // namespace expertmesh
