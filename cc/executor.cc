#include "executor.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <stdexcept>
#include <thread>

namespace jmo {
namespace {

// A compiler may take several hundred megabytes.
constexpr unsigned kMaxCompilers = 8;

struct Registry {
  std::mutex mutex;
  std::map<std::string, std::unique_ptr<Executor>> executors;
};

// Never destroyed: XLA's threads may still be running kernels while the process exits.
Registry& registry() {
  static Registry* instance = new Registry;
  return *instance;
}

}  // namespace

void register_executor(const std::string& name, std::unique_ptr<Executor> executor) {
  std::lock_guard<std::mutex> lock(registry().mutex);
  registry().executors.emplace(name, std::move(executor));
}

Executor& find_executor(const std::string& name) {
  std::lock_guard<std::mutex> lock(registry().mutex);
  auto found = registry().executors.find(name);
  if (found == registry().executors.end()) {
    throw std::runtime_error("implementation '" + name +
                             "' has not been started in this process; call "
                             "jax_metal_ops.implementations() before running exported code");
  }
  return *found->second;
}

void in_parallel(size_t count, const std::function<void(size_t)>& work) {
  std::vector<std::exception_ptr> failures(count);
  std::atomic<size_t> next{0};
  auto take_turns = [&] {
    for (size_t i; (i = next++) < count;) {
      try {
        work(i);
      } catch (const std::exception&) {
        failures[i] = std::current_exception();
        next = count;
      }
    }
  };
  size_t cores = std::clamp(std::thread::hardware_concurrency(), 1u, kMaxCompilers);
  std::vector<std::future<void>> threads;
  while (threads.size() < std::min(count, cores)) {
    threads.push_back(std::async(std::launch::async, take_turns));
  }
  for (auto& thread : threads) thread.get();
  for (const auto& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace jmo
