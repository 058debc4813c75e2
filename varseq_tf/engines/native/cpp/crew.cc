#include "crew.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "cores.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace varseq {
namespace {

// Denormals appear as gradients fade over long rows, and cost a hundred cycles each.
#if defined(__x86_64__)
constexpr unsigned long kFlushDenormals = 0x8040;
unsigned long float_mode() { return _mm_getcsr(); }
void set_float_mode(unsigned long mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr unsigned long kFlushDenormals = 1ul << 24;
unsigned long float_mode() {
  unsigned long mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(unsigned long mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("yield"); }
#else
constexpr unsigned long kFlushDenormals = 0;
unsigned long float_mode() { return 0; }
void set_float_mode(unsigned long) {}
void relax() {}
#endif

// One turn of a busy wait. Now and then it offers the core to a thread that may need it more.
void wait_a_moment(unsigned turn) {
  if (turn % 128 == 0) {
    std::this_thread::yield();
  } else {
    relax();
  }
}

// Every `stride`th item from `first` on.
struct Share {
  void (*call)(const void*, int);
  const void* data;
  int first, stride, items;

  void run() const {
    for (int item = first; item < items; item += stride) call(data, item);
  }
};

}  // namespace

struct alignas(64) Worker {
  enum State { kIdle, kOffered, kTaken };
  // Longer than the gap between two layers' calls: waking a sleeper costs about as much.
  static constexpr std::chrono::microseconds kSpin{500};

  std::atomic<State> state{kIdle};
  std::atomic<bool> asleep{false};
  Share share{};
  Worker* next = nullptr;
  std::mutex mutex;
  std::condition_variable wake;

  void offer(const Share& offered) {
    share = offered;
    state = kOffered;
    if (asleep) {
      std::lock_guard<std::mutex> lock(mutex);
      wake.notify_one();
    }
  }

  // The owner of the crew tries too, so a worker that is slow to wake delays nothing.
  void try_share() {
    State expected = kOffered;
    if (state != kOffered || !state.compare_exchange_strong(expected, kTaken)) return;
    share.run();
    state.store(kIdle, std::memory_order_release);
  }

  void await_offer() {
    auto deadline = std::chrono::steady_clock::now() + kSpin;
    for (unsigned turn = 1; state != kOffered; ++turn) {
      wait_a_moment(turn);
      if (turn % 64 != 0 || std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock<std::mutex> lock(mutex);
      asleep = true;
      if (state != kOffered) wake.wait(lock);
      asleep = false;
      // Even if the owner took the share back, more are likely to follow.
      deadline = std::chrono::steady_clock::now() + kSpin;
    }
  }

  [[noreturn]] void serve() {
    set_float_mode(float_mode() | kFlushDenormals);
    for (;;) {
      await_offer();
      try_share();
    }
  }
};

struct Guest {
  enum Access { kClosed, kOpen, kJoined };
  Worker worker;
  std::atomic<Access> access{kClosed};
};

namespace {

struct Pool {
  std::mutex mutex;
  Worker* idle = nullptr;
  int lent = 0;

  // Null if every core has a thread already, or the system refuses another.
  Worker* lend(int cores) {
    std::lock_guard<std::mutex> lock(mutex);
    if (lent + 1 >= cores) return nullptr;
    if (!idle) {
      try {
        auto worker = std::make_unique<Worker>();
        std::thread(&Worker::serve, worker.get()).detach();
        idle = worker.release();
      } catch (const std::exception&) {
        return nullptr;
      }
    }
    ++lent;
    Worker* worker = idle;
    idle = worker->next;
    return worker;
  }

  void take_back(Worker* worker) {
    std::lock_guard<std::mutex> lock(mutex);
    worker->next = idle;
    idle = worker;
    --lent;
  }
};

// Never destroyed, since workers outlive main(). A forked child has none of the threads, and
// starts a pool of its own.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

Crew::Crew(int size) : guest_(std::make_unique<Guest>()), float_mode_(float_mode()) {
  set_float_mode(float_mode_ | kFlushDenormals);
  const int cores = size > 1 ? usable_cores() : 1;
  for (Worker** last = &workers_; size_ < size && (*last = pool->lend(cores)); ++size_) {
    last = &(*last)->next;
    *last = nullptr;
  }
}

Crew::~Crew() {
  while (Worker* worker = workers_) {
    workers_ = worker->next;
    pool->take_back(worker);
  }
  set_float_mode(float_mode_);
}

int Crew::size() const { return size_ + (guest_->access == Guest::kJoined); }

void Crew::open() { guest_->access = Guest::kOpen; }

void Crew::close() { guest_->access = Guest::kClosed; }

void Crew::join() {
  Guest::Access expected = Guest::kOpen;
  if (!guest_->access.compare_exchange_strong(expected, Guest::kJoined)) return;
  for (unsigned turn = 1; guest_->access == Guest::kJoined; ++turn) {
    guest_->worker.try_share();
    wait_a_moment(turn);
  }
}

void Crew::run(int items, void (*call)(const void*, int), const void* data) {
  const int count = size();
  guest_->worker.next = workers_;
  Worker* const all = count > size_ ? &guest_->worker : workers_;
  int first = 1;
  for (Worker* worker = all; worker && first < items; worker = worker->next) {
    worker->offer({call, data, first++, count, items});
  }
  Share{call, data, 0, count, items}.run();
  for (Worker* worker = all; worker; worker = worker->next) worker->try_share();
  for (Worker* worker = all; worker; worker = worker->next) {
    for (unsigned turn = 1; worker->state != Worker::kIdle; ++turn) wait_a_moment(turn);
  }
}

}  // namespace varseq
