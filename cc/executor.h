// What the handler asks of an executor. Failures are exceptions whose text names the cause.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "program.h"

namespace jmo {

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Span {
  char* data;
  uint64_t size;
};

// One custom call. Under vmap the Program runs once for each instance.
struct Call {
  // Each operand's whole XLA buffer, in the Program's order.
  std::vector<Span> buffers;
  // For each instance, the byte at which each operand starts within its buffer.
  std::vector<std::vector<uint64_t>> instances;

  // On a GPU platform: XLA's stream, and memory that lasts until the call's work on it is done.
  void* stream = nullptr;
  std::function<char*(uint64_t size)> allocate;
};

// A compiled Program. XLA runs it from several threads at once.
class Executable {
 public:
  virtual ~Executable() = default;
  virtual void run(const Call& call) const = 0;
};

class Executor {
 public:
  virtual ~Executor() = default;
  // `program` outlives the result.
  virtual std::unique_ptr<Executable> load(const Program& program) = 0;
  virtual bool runs_on_stream() const { return false; }
};

// The first registration of a name stands for the life of the process.
void register_executor(const std::string& name, std::unique_ptr<Executor> executor);
Executor& find_executor(const std::string& name);

// Turns Metal source into a binary image, for the executors that have no Metal compiler.
using Compiler = std::function<std::string(const Kernel&)>;

// Calls `work` with each number below `count`, on a few new threads, and throws the lowest number's
// failure. The caller only waits, so Ctrl-C reaches Python's main thread and not a compiler.
void in_parallel(size_t count, const std::function<void(size_t)>& work);

// Builds each kernel once, whatever Programs, lengths and threads it appears with.
template <typename Built>
class KernelCache {
 public:
  template <typename Build>
  std::shared_ptr<Built> get(const Kernel& kernel, Build build) {
    Entry& entry = find(kernel);
    std::lock_guard<std::mutex> lock(entry.mutex);
    if (!entry.built) entry.built = build(kernel);
    return entry.built;
  }

  template <typename Build>
  std::vector<std::shared_ptr<Built>> get_all(const std::vector<Kernel>& kernels, Build build) {
    std::vector<std::shared_ptr<Built>> built(kernels.size());
    in_parallel(kernels.size(), [&](size_t i) { built[i] = get(kernels[i], build); });
    return built;
  }

 private:
  struct Entry {
    std::mutex mutex;
    std::shared_ptr<Built> built;
  };

  Entry& find(const Kernel& kernel) {
    std::lock_guard<std::mutex> lock(mutex_);
    return entries_[{kernel.name, kernel.options, *kernel.source}];
  }

  std::mutex mutex_;
  std::map<std::tuple<std::string, std::string, std::string>, Entry> entries_;
};

}  // namespace jmo
