#include "runtime/pool.h"

#include <pthread.h>
#include <sched.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace expertmesh {
namespace {

constexpr int kSpinsBetweenChecks = 64;
constexpr int kSpinsBeforeYielding = 4096;

void open(Word& door) {
  if (door.exchange(Doors::kAwake) != Doors::kAwake) futex_wake(door);
}

}  // namespace

Pool::Pool(std::vector<int> cpus, Doors& doors, std::chrono::nanoseconds patience)
    : cpus_(std::move(cpus)), doors_(doors), patience_(patience), lanes_(cpus_.size()) {
  if (cpus_.empty()) throw std::invalid_argument("a pool needs at least one CPU");
  std::vector<bool> taken(kMostCpus);
  for (int cpu : cpus_) {
    if (cpu < 0 || cpu >= kMostCpus || taken[cpu])
      throw std::invalid_argument("CPU " + std::to_string(cpu) + " is out of range or listed twice");
    taken[cpu] = true;
  }
  for (int thread = 1; thread < threads(); ++thread) {
    door(thread) = Doors::kAsleep;
    lanes_[thread].thread = std::thread(&Pool::help, this, thread);
  }
}

Pool::~Pool() {
  if (getpid() != owner_) {  // a forked child has none of the threads
    for (int thread = 1; thread < threads(); ++thread) new (&lanes_[thread].thread) std::thread;
    return;
  }
  stopping_ = true;
  wake_helpers();
  for (int thread = 1; thread < threads(); ++thread) lanes_[thread].thread.join();
}

void Pool::run(int tasks, const void* body, Call call) {
  if (tasks <= 1) {
    if (tasks == 1) call(body, 0, 0);
    return;
  }
  body_ = body, call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  auto bound = [&](int64_t thread) { return int((thread * tasks + threads() - 1) / threads()); };
  for (int thread = threads() - 1; thread >= 0; --thread)
    lanes_[thread].unclaimed.store({bound(thread), bound(thread + 1)});
  const bool expected = std::exchange(handover_expected_, false);
  if (!expected) wake_helpers();
  work(0, expected);
  for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0; ++spins) {
    if (spins < kSpinsBeforeYielding && patience_.count() > 0)
      relax();
    else
      sched_yield();
  }
}

bool Pool::Lane::has_work() const {
  const Range range = unclaimed.load();
  return range.begin < range.end;
}

int Pool::Lane::claim(bool first) {
  for (Range range = unclaimed.load(); range.begin < range.end;) {
    const Range rest = first ? Range{range.begin + 1, range.end} : Range{range.begin, range.end - 1};
    if (unclaimed.compare_exchange_weak(range, rest)) return first ? range.begin : rest.end;
  }
  return -1;
}

void Pool::work(int thread, bool wake_after_first) {
  int done = 0;
  for (int step = 0; step < threads(); ++step) {
    Lane& lane = lanes_[(thread + step) % threads()];
    for (int task; (task = lane.claim(step == 0)) >= 0; ++done) {
      call_(body_, task, thread);
      if (thread == 0)
        doors_.heartbeat.word.store(doors_.heartbeat.word.load() + 1, std::memory_order_relaxed);
      if (std::exchange(wake_after_first, false)) wake_helpers();
    }
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::wake_helpers() {
  for (int thread = 1; thread < threads(); ++thread)
    if (door(thread).load() != Doors::kAwake) open(door(thread));
}

void Pool::hand_over(std::span<Doors* const> peers) {
  for (int thread = 1; thread < threads(); ++thread) {
    Word* twin = nullptr;
    for (Doors* peer : peers)
      if (Word& word = peer->helpers[cpus_[thread]].word; !twin && word.load() != Doors::kAbsent)
        twin = &word;
    lanes_[thread].twin.store(twin);
    if (door(thread).exchange(Doors::kAsleep) == Doors::kAwake) continue;
    // The helper had gone to sleep already.
    if ((twin = lanes_[thread].twin.exchange(nullptr))) open(*twin);
  }
}

void Pool::help(int thread) {
  cpu_set_t cpu;
  CPU_ZERO(&cpu);
  CPU_SET(cpus_[thread], &cpu);
  pthread_setaffinity_np(pthread_self(), sizeof cpu, &cpu);
  pthread_setname_np(pthread_self(), "expertmesh-pool");

  Word& state = door(thread);
  while (!stopping_) {
    auto give_up = Clock::time_point::min();
    for (int spins = 1; state.load() == Doors::kAwake && !stopping_; ++spins) {
      if (lanes_[thread].has_work()) {
        work(thread);
        give_up = Clock::time_point::min();
      } else if (spins % kSpinsBetweenChecks != 0) {
        relax();
      } else if (give_up == Clock::time_point::min()) {
        give_up = Clock::now() + patience_;
      } else if (Clock::now() >= give_up) {
        state.store(Doors::kAsleep);
        if (lanes_[thread].has_work()) state.store(Doors::kAwake);  // posted while we still looked awake
      }
    }
    if (Word* twin = lanes_[thread].twin.exchange(nullptr)) open(*twin);
    if (!stopping_) futex_wait(state, Doors::kAsleep);
  }
}

}  // namespace expertmesh
