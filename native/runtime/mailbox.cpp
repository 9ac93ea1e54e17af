#include "runtime/mailbox.h"

namespace expertmesh {
namespace {

void ring(Doors& doors) {
  doors.bell.word.fetch_add(1);
  futex_wake(doors.bell.word);
}

}  // namespace

void Caller::submit(std::span<Caller* const> callers, Pool& pool, uint32_t subject, uint32_t size,
                    uint32_t epoch) {
  std::vector<Doors*> workers;
  const auto now = Clock::now();
  for (Caller* caller : callers) {
    Mailbox& mailbox = caller->mailbox_;
    mailbox.subject = subject, mailbox.size = size, mailbox.epoch = epoch;
    mailbox.deadline = now + caller->timeout_;
    caller->heartbeat_ = caller->worker_.heartbeat.word;
    mailbox.posted.fetch_add(1);
    workers.push_back(&caller->worker_);
  }
  pool.hand_over(workers);
  // The first worker shares this thread's core and may take it at once, so it is rung last.
  for (auto worker = workers.rbegin(); worker != workers.rend(); ++worker) ring(**worker);
}

void Caller::wait(std::span<Caller* const> callers, Pool& pool) {
  for (Caller* caller : callers) caller->wait();
  pool.expect_handover();
}

void Caller::wait() {
  const uint32_t id = mailbox_.posted;
  for (uint32_t answered; (answered = mailbox_.answered) != id;) {
    const auto now = Clock::now();
    if (const uint32_t latest = worker_.heartbeat.word; latest != heartbeat_)
      heartbeat_ = latest, mailbox_.deadline = now + timeout_;
    if (now >= mailbox_.deadline.load()) throw CallFailed(name_ + " stopped responding");
    futex_wait(mailbox_.answered, answered, timeout_ / 4);
  }
  if (mailbox_.outcome == Mailbox::kExpired) throw CallFailed(name_ + " reached the call after its deadline");
  if (mailbox_.outcome == Mailbox::kWrongEpoch) throw CallFailed(name_ + " serves another placement");
  if (mailbox_.outcome != Mailbox::kDone) throw CallFailed(name_ + " failed; its log has the cause");
}

int Listener::attach(Mailbox& mailbox, Doors& caller) {
  clients_.push_back({&mailbox, &caller});
  return int(clients_.size()) - 1;
}

std::optional<Listener::Call> Listener::poll() {
  for (size_t looked = 0; looked < clients_.size(); ++looked) {
    turn_ = (turn_ + 1) % clients_.size();
    Mailbox& mailbox = *clients_[turn_].mailbox;
    const uint32_t id = mailbox.posted;
    if (id == mailbox.answered) continue;
    const Call call{int(turn_), id, mailbox.subject, mailbox.size};
    if (mailbox.epoch != epoch_)
      answer(call, Mailbox::kWrongEpoch);
    else if (Clock::now() > mailbox.deadline.load())
      answer(call, Mailbox::kExpired);
    else
      return call;
  }
  return std::nullopt;
}

std::optional<Listener::Call> Listener::next() {
  for (Word& bell = pool_.doors().bell.word;;) {
    const uint32_t rings = bell;
    if (interrupted_.exchange(false)) return std::nullopt;
    const std::optional<Call> call = poll();
    if (!call) {
      futex_wait(bell, rings);
      continue;
    }
    pool_.expect_handover();
    const auto known = graphs_.find({call->mailbox, call->subject, call->size});
    if (known == graphs_.end()) return call;
    try {
      known->second->replay();
    } catch (const std::exception&) {
      return call;  // The slow path meets the same error, and can report it.
    }
    answer(*call, Mailbox::kDone);
  }
}

void Listener::answer(const Call& call, Mailbox::Outcome outcome) {
  const Client& client = clients_.at(call.mailbox);
  client.mailbox->outcome = outcome;
  pool_.hand_over({&client.doors, 1});
  client.mailbox->answered = call.id;
  futex_wake(client.mailbox->answered);
}

void Listener::remember(const Call& call, std::shared_ptr<const Graph> graph) {
  graphs_[{call.mailbox, call.subject, call.size}] = std::move(graph);
}

void Listener::interrupt() {
  interrupted_ = true;
  ring(pool_.doors());
}

}  // namespace expertmesh
