// Calls between processes through shared memory. A mailbox carries one call at a time; a caller that
// wants several in flight opens several.
#pragma once

#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>

#include "runtime/graph.h"
#include "runtime/pool.h"

namespace expertmesh {

struct CallFailed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The head of a shared segment, whose rest holds the call's tensors. It starts as zeros.
struct alignas(64) Mailbox {
  enum Outcome : uint32_t { kDone, kFailed, kExpired, kWrongEpoch };
  Word posted;    // the id of the latest call
  Word answered;  // the id of the latest answer; an answer to an abandoned call matches no waiter
  Word subject, size, epoch, outcome;
  std::atomic<Clock::time_point> deadline;
};

class Caller {
 public:
  // A call is given up when the worker has shown no heartbeat for `timeout`.
  Caller(std::string name, Mailbox& mailbox, Doors& worker, std::chrono::nanoseconds timeout)
      : name_(std::move(name)), mailbox_(mailbox), worker_(worker), timeout_(timeout) {}

  // Posts a call to each worker and hands them the pool's cores.
  static void submit(std::span<Caller* const> callers, Pool& pool, uint32_t subject, uint32_t size,
                     uint32_t epoch);
  // Throws CallFailed unless every worker answers that it is done.
  static void wait(std::span<Caller* const> callers, Pool& pool);

 private:
  void wait();

  const std::string name_;
  Mailbox& mailbox_;
  Doors& worker_;
  const std::chrono::nanoseconds timeout_;
  uint32_t heartbeat_ = 0;  // the worker's, when the deadline was last set
};

class Listener {
 public:
  struct Call {
    int mailbox;
    uint32_t id, subject, size;
  };

  Listener(Pool& pool, uint32_t epoch) : pool_(pool), epoch_(epoch) {}

  // Returns the mailbox's number.
  int attach(Mailbox& mailbox, Doors& caller);
  // Answers calls that have a remembered graph, and returns the first that has none. Returns nothing
  // after `interrupt`.
  std::optional<Call> next();
  void answer(const Call& call, Mailbox::Outcome outcome);
  // From now on, `graph` answers calls to this mailbox with this subject and size.
  void remember(const Call& call, std::shared_ptr<const Graph> graph);
  // The only method that another thread may call.
  void interrupt();

 private:
  struct Client {
    Mailbox* mailbox;
    Doors* doors;
  };

  std::optional<Call> poll();

  Pool& pool_;
  const uint32_t epoch_;
  std::vector<Client> clients_;
  size_t turn_ = 0;
  std::map<std::tuple<int, uint32_t, uint32_t>, std::shared_ptr<const Graph>> graphs_;
  std::atomic<bool> interrupted_{false};
};

}  // namespace expertmesh
