// The pool and the mailboxes under load, for ThreadSanitizer. Threads stand in for processes.
#include <deque>

#include "check.h"
#include "runtime/mailbox.h"

using namespace expertmesh;
using namespace std::chrono_literals;

namespace {

constexpr int kRounds = 3000, kValues = 13, kClients = 2, kWorkers = 2;

void each_task_runs_once(std::chrono::nanoseconds patience) {
  const auto doors = std::make_unique<Doors>();
  Pool pool({0, 1, 2, 3}, *doors, patience);
  for (int round = 0; round < kRounds; ++round) {
    std::vector<int> runs(round % 23), by_thread(pool.threads());  // plain memory, so that a race shows
    pool.run(int(runs.size()), [&](int task, int thread) { ++runs[task], ++by_thread[thread]; });
    CHECK(runs == std::vector<int>(runs.size(), 1));
    if (round % 7 == 0) pool.hand_over({});
  }
}

struct Channel {
  Mailbox mailbox{};
  int question[kValues], answer[kValues];
};

void calls_carry_their_data() {
  static Doors client_doors[kClients], worker_doors[kWorkers];
  static Channel channels[kWorkers][kClients];
  std::deque<Pool> pools;
  std::deque<Listener> listeners;
  std::vector<std::thread> workers, clients;
  for (int worker = 0; worker < kWorkers; ++worker) {
    Pool& pool = pools.emplace_back(std::vector{0, 1}, worker_doors[worker], 20us);
    Listener& listener = listeners.emplace_back(pool, 7);
    for (int client = 0; client < kClients; ++client)
      listener.attach(channels[worker][client].mailbox, client_doors[client]);
    workers.emplace_back([&pool, &listener, worker] {
      while (const auto call = listener.next()) {
        const auto graph = std::make_shared<Graph>();
        graph->operations.push_back([&pool, &channel = channels[worker][call->mailbox], call] {
          pool.run(call->size, [&](int i, int) { channel.answer[i] = channel.question[i] + call->subject; });
        });
        graph->replay();
        if (call->size % 2) listener.remember(*call, graph);
        listener.answer(*call, Mailbox::kDone);
      }
    });
  }
  for (int client = 0; client < kClients; ++client) {
    clients.emplace_back([client, &pool = pools.emplace_back(std::vector{0, 1}, client_doors[client], 20us)] {
      Caller first("first", channels[0][client].mailbox, worker_doors[0], 60s);
      Caller second("second", channels[1][client].mailbox, worker_doors[1], 60s);
      Caller* const callers[] = {&first, &second};
      for (int round = 0; round < kRounds; ++round) {
        const int size = round % kValues, subject = round % 3;
        pool.run(size * kWorkers,
                 [&](int i, int) { channels[i % kWorkers][client].question[i / kWorkers] = round + i; });
        Caller::submit(callers, pool, subject, size, 7);
        Caller::wait(callers, pool);
        pool.run(size * kWorkers, [&](int i, int) {
          CHECK(channels[i % kWorkers][client].answer[i / kWorkers] == round + i + subject);
        });
      }
    });
  }
  for (std::thread& client : clients) client.join();
  for (Listener& listener : listeners) listener.interrupt();
  for (std::thread& worker : workers) worker.join();
}

}  // namespace

int main() {
  each_task_runs_once(0us);
  each_task_runs_once(20us);
  calls_carry_their_data();
  std::puts("the pool and the mailboxes hold");
}
