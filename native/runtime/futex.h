// Sleeping and waking on a word, which may lie in memory shared between processes.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <ctime>

namespace expertmesh {

using Word = std::atomic<uint32_t>;
using Clock = std::chrono::steady_clock;  // one time line for all processes of a host

// Sleeps while `word` holds `value`. May return early.
inline void futex_wait(Word& word, uint32_t value) { syscall(SYS_futex, &word, FUTEX_WAIT, value, nullptr); }

inline void futex_wait(Word& word, uint32_t value, std::chrono::nanoseconds longest) {
  const timespec timeout{time_t(longest.count() / 1'000'000'000), long(longest.count() % 1'000'000'000)};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &timeout);
}

inline void futex_wake(Word& word) { syscall(SYS_futex, &word, FUTEX_WAKE, 1); }

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace expertmesh
