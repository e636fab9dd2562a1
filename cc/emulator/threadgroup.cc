#include "emulator/threadgroup.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <future>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <thread>

#include "emulator/fiber.h"

namespace jmo::emulator {
namespace {

// Why a thread has stopped. From kSimdgroupBarrier on, it waits for its simdgroup alone.
enum class Wait { kReturned, kThreadgroupBarrier, kSimdgroupBarrier, kExchange, kMultiply };

struct Thread {
  void* fiber;
  Wait wait;
  int fences;
  const char* file;
  int line;
};

// What the lanes of the running simdgroup hand each other. Lanes bring values to `offered` while
// slower ones still read the last exchange's from `values`.
struct Exchange {
  unsigned long offered[kSimdWidth], values[kSimdWidth];
  unsigned running;
  alignas(32) float a[64], b[64], c[64], product[64];
};

// Where a lane's two elements lie in a row-major 8x8 matrix on Apple GPUs.
constexpr unsigned matrix_position(unsigned lane) {
  unsigned row = (lane >> 2 & 4) + (lane >> 1 & 3), column = (lane >> 1 & 4) + (lane & 1) * 2;
  return row * 8 + column;
}

void multiply_matrices(Exchange& exchange) {
  using Quad = float __attribute__((vector_size(16), may_alias));
  const Quad* b = reinterpret_cast<const Quad*>(exchange.b);
  for (int row = 0; row < 8; ++row) {
    Quad low = reinterpret_cast<const Quad*>(exchange.c)[2 * row];
    Quad high = reinterpret_cast<const Quad*>(exchange.c)[2 * row + 1];
    for (int k = 0; k < 8; ++k) {
      low += exchange.a[row * 8 + k] * b[2 * k];
      high += exchange.a[row * 8 + k] * b[2 * k + 1];
    }
    reinterpret_cast<Quad*>(exchange.product)[2 * row] = low;
    reinterpret_cast<Quad*>(exchange.product)[2 * row + 1] = high;
  }
}

// One host thread's share of a dispatch. Each simdgroup runs until the next threadgroup barrier,
// its lanes taking turns from one collective to the next.
class Worker {
 public:
  static inline thread_local Worker* running = nullptr;

  void begin_dispatch(const Grid& grid, const JmoLaunch& launch, Checker* checker) {
    grid_ = &grid;
    launch_ = launch;
    checker_ = checker;
    uint64_t count = volume(grid.threadgroup);
    if (!stacks_ || stacks_->count() < count) stacks_ = std::make_unique<FiberStacks>(count);
    variables_.clear();
    memory_used_ = memory_end_ = 0;
    fault_.clear();
    for (size_t i = 0; i < grid.threadgroup_memory.size(); ++i) {
      launch_.threadgroup_buffers[i] =
          allocate("threadgroup(" + std::to_string(i) + ")", grid.threadgroup_memory[i], 16);
    }
  }

  void run_threadgroup(unsigned group) {
    group_ = group;
    threads_.resize(threads_in(group));
    for (size_t i = 0; i < threads_.size(); ++i) {
      threads_[i] = {stacks_->prepare(i, start_thread), Wait::kThreadgroupBarrier, 0, nullptr, 0};
    }
    if (checker_) checker_->begin_threadgroup();
    running = this;
    do {
      for (first_ = 0; first_ < threads_.size(); first_ += kSimdWidth) run_simdgroup();
    } while (pass_threadgroup_barrier());
  }

  unsigned lane() const { return current_ - first_; }
  Exchange& exchange() { return exchange_; }

  // Parks the current thread, and resumes the next lane or, after the last, the scheduler.
  void wait(Wait why, int fences, const char* file, int line) {
    Thread& self = threads_[current_];
    self = {nullptr, why, fences, file, line};
    current_ = next_running(current_ + 1);
    jmo_switch_fiber(&self.fiber, current_ < end_ ? threads_[current_].fiber : scheduler_);
  }

  unsigned long variable(const void* key, const char* name, unsigned long size,
                         unsigned long alignment) {
    for (const auto& [known, address] : variables_) {
      if (known == key) return address;
    }
    unsigned long address = allocate(name, size, alignment);
    if (!fault_.empty()) abandon();
    return variables_.emplace_back(key, address).second;
  }

  void check(const char* address, unsigned long size, unsigned alignment, int kind,
             const char* site) {
    if (!checker_ || size == 0 || stacks_->holds(current_, address)) return;
    const char* launch = reinterpret_cast<const char*>(&launch_);
    if (address >= launch && address < launch + sizeof launch_) return;
    Access access{address, size, alignment, kind, site, current_};
    if (!checker_->check(access, fault_) && !grid_->library->holds(address)) {
      fault_ = checker_->describe_stray(access);
    }
    if (!fault_.empty()) abandon(site);
  }

  void index_out_of_range(const char* site) {
    fault_ = "an array index is out of bounds";
    abandon(site);
  }

 private:
  static void start_thread() {
    Worker& worker = *running;
    worker.grid_->library->run_thread(worker.launch_, worker.group_, worker.current_);
    worker.wait(Wait::kReturned, 0, nullptr, 0);
  }

  // No exception can cross a kernel's frames, so leave the fibers and let the scheduler throw.
  void abandon(const char* site = nullptr) {
    if (site) fault_ = site + (": thread " + std::to_string(current_) + ": " + fault_);
    jmo_switch_fiber(&threads_[current_].fiber, scheduler_);
  }

  [[noreturn]] void fail(const std::string& fault) const {
    throw std::runtime_error("kernel " + grid_->kernel_name + ", threadgroup " +
                             std::to_string(group_) + ": " + fault);
  }

  size_t threads_in(unsigned group) const {
    size_t count = 1;
    for (int axis = 0; axis < 3; group /= launch_.groups[axis++]) {
      uint64_t full = grid_->threadgroup[axis];
      count *= std::min(full, grid_->threads[axis] - group % launch_.groups[axis] * full);
    }
    return count;
  }

  unsigned next_running(unsigned thread) const {
    while (thread < end_ && threads_[thread].wait == Wait::kReturned) ++thread;
    return thread;
  }

  // The first thread of the range that has not returned. All others must wait where it does.
  const Thread* common_wait(unsigned begin, unsigned end) const {
    const Thread* leader = nullptr;
    for (unsigned i = begin; i < end; ++i) {
      const Thread& thread = threads_[i];
      if (thread.wait == Wait::kReturned) continue;
      if (!leader) leader = & thread;
      if (thread.wait != leader->wait || thread.line != leader->line) {
        auto place = [&](const Thread& t) {
          return "thread " + std::to_string(&t - threads_.data()) + " waits at " + t.file + ":" +
                 std::to_string(t.line);
        };
        fail("divergent barrier or simdgroup function: " + place(*leader) + ", but " +
             place(thread));
      }
    }
    return leader;
  }

  void run_simdgroup() {
    end_ = std::min<size_t>(first_ + kSimdWidth, threads_.size());
    while ((current_ = next_running(first_)) < end_) {
      jmo_switch_fiber(&scheduler_, threads_[current_].fiber);
      if (!fault_.empty()) fail(fault_);
      const Thread* leader = common_wait(first_, end_);
      if (!leader || leader->wait == Wait::kThreadgroupBarrier) return;
      complete_collective(*leader);
    }
  }

  void complete_collective(const Thread& leader) {
    exchange_.running = 0;
    for (unsigned i = first_; i < end_; ++i) {
      exchange_.running |= unsigned{threads_[i].wait != Wait::kReturned} << (i - first_);
    }
    if (leader.wait == Wait::kExchange) {
      std::memcpy(exchange_.values, exchange_.offered, sizeof exchange_.values);
    } else if (leader.wait == Wait::kMultiply) {
      if (~exchange_.running) {
        fail(leader.file + (":" + std::to_string(leader.line)) +
             ": a matrix multiply needs all 32 lanes");
      }
      multiply_matrices(exchange_);
    } else if (checker_) {
      checker_->simdgroup_barrier(first_ / kSimdWidth, leader.fences);
    }
  }

  // A thread that has returned counts as arrived. False once all have.
  bool pass_threadgroup_barrier() {
    const Thread* leader = common_wait(0, threads_.size());
    if (leader && checker_) checker_->threadgroup_barrier(leader->fences);
    return leader != nullptr;
  }

  unsigned long allocate(const std::string& name, uint64_t size, uint64_t alignment) {
    memory_used_ = (memory_used_ + alignment - 1) / alignment * alignment + size;
    uint64_t start = (memory_end_ + Checker::kRedZone + 63) / 64 * 64;
    if (memory_used_ > kMaxThreadgroupBytes || start + size > sizeof memory_) {
      fault_ = "'" + name + "' takes threadgroup memory to " + std::to_string(memory_used_) +
               " bytes, past the limit of 32768";
      return 0;
    }
    memory_end_ = start + size;
    if (checker_) checker_->add_threadgroup_memory(name, memory_ + start, size);
    return reinterpret_cast<unsigned long>(memory_ + start);
  }

  const Grid* grid_ = nullptr;
  JmoLaunch launch_;
  Checker* checker_ = nullptr;
  std::unique_ptr<FiberStacks> stacks_;
  std::vector<Thread> threads_;
  void* scheduler_ = nullptr;
  unsigned group_ = 0, first_ = 0, end_ = 0, current_ = 0;
  Exchange exchange_;
  std::string fault_;

  std::vector<std::pair<const void*, unsigned long>> variables_;
  uint64_t memory_used_ = 0, memory_end_ = 0;
  alignas(64) char memory_[kMaxThreadgroupBytes + 128 * Checker::kRedZone];
};

// A stack takes two memory mappings, and Linux allows a process 65,530.
constexpr unsigned kMaxWorkers = 16;

// Mapping and touching the stacks costs more than a small kernel, so workers are kept.
class WorkerPool {
 public:
  std::shared_ptr<Worker> borrow() {
    std::unique_lock<std::mutex> lock(mutex_);
    if (idle_.empty() && made_ < kMaxWorkers) {
      idle_.push_back(new Worker);
      ++made_;
    }
    returned_.wait(lock, [&] { return !idle_.empty(); });
    Worker* worker = idle_.back();
    idle_.pop_back();
    lock.unlock();
    return {worker, [this](Worker* returned) {
              std::lock_guard<std::mutex> lock(mutex_);
              idle_.push_back(returned);
              returned_.notify_one();
            }};
  }

 private:
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<Worker*> idle_;
  unsigned made_ = 0;
};

Worker& offer(unsigned long value, const char* file, int line) {
  Worker& worker = *Worker::running;
  worker.exchange().offered[worker.lane()] = value;
  worker.wait(Wait::kExchange, 0, file, line);
  return worker;
}

unsigned long shuffle(unsigned long value, unsigned source, const char* file, int line) {
  const Exchange& exchange = offer(value, file, line).exchange();
  return source < kSimdWidth && (exchange.running >> source & 1) ? exchange.values[source] : value;
}

unsigned gather(unsigned long value, unsigned long* values, const char* file, int line) {
  const Exchange& exchange = offer(value, file, line).exchange();
  std::memcpy(values, exchange.values, sizeof exchange.values);
  return exchange.running;
}

JmoPair multiply_add(JmoPair a, JmoPair b, JmoPair c, const char* file, int line) {
  Worker& worker = *Worker::running;
  Exchange& exchange = worker.exchange();
  unsigned position = matrix_position(worker.lane());
  std::memcpy(exchange.a + position, &a, sizeof a);
  std::memcpy(exchange.b + position, &b, sizeof b);
  std::memcpy(exchange.c + position, &c, sizeof c);
  worker.wait(Wait::kMultiply, 0, file, line);
  return {exchange.product[position], exchange.product[position + 1]};
}

template <Wait kBarrier>
void barrier(int fences, const char* file, int line) {
  Worker::running->wait(kBarrier, fences, file, line);
}

}  // namespace

const JmoHooks& hooks() {
  static const JmoHooks table{
      barrier<Wait::kThreadgroupBarrier>,
      barrier<Wait::kSimdgroupBarrier>,
      shuffle,
      gather,
      multiply_add,
      [] { return Worker::running->lane(); },
      [](auto... arguments) { return Worker::running->variable(arguments...); },
      [](auto... arguments) { Worker::running->check(arguments...); },
      [](const char* site) { Worker::running->index_out_of_range(site); },
  };
  return table;
}

void run_grid(const Grid& grid, Checker* checker) {
  JmoLaunch launch{};
  for (size_t slot = 0; slot < kMaxBuffers; ++slot) {
    launch.buffers[slot] = reinterpret_cast<unsigned long>(grid.buffers[slot]);
  }
  unsigned groups = 1;
  for (int axis = 0; axis < 3; ++axis) {
    launch.grid[axis] = grid.threads[axis];
    launch.threadgroup[axis] = grid.threadgroup[axis];
    launch.groups[axis] =
        (grid.threads[axis] + grid.threadgroup[axis] - 1) / grid.threadgroup[axis];
    groups *= launch.groups[axis];
  }

  static WorkerPool* pool = new WorkerPool;
  std::atomic<unsigned> next{0};
  auto work = [&] {
    std::shared_ptr<Worker> worker = pool->borrow();
    worker->begin_dispatch(grid, launch, checker);
    for (unsigned group; (group = next++) < groups;) worker->run_threadgroup(group);
  };
  unsigned cores =
      checker ? 1 : std::min({groups, std::thread::hardware_concurrency(), kMaxWorkers});
  std::vector<std::future<void>> helpers;
  for (unsigned i = 1; i < cores; ++i) helpers.push_back(std::async(std::launch::async, work));
  work();
  for (auto& helper : helpers) helper.get();
}

}  // namespace jmo::emulator
