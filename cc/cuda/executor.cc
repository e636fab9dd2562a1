#include "cuda/executor.h"

#include "cuda/graph.h"

namespace jmo::cuda {
namespace {

// Loaded as a CUDA library, which belongs to no context, so one handle serves every device.
struct Function {
  std::string image;
  void* handle = nullptr;
};

// Fewer launches gain nothing from a graph. More would make one slow to build and large to keep.
constexpr double kFewestInGraph = 16, kMostInGraph = 4096;
// More scratch means long kernels, which hide a stream's costs and would wait for a graph's
// updates.
constexpr uint64_t kSteadyScratchBytes = 64 << 20;
// But a stream queues only about this many launches. Past that it holds the host back, and then
// runs dry while the host prepares the next call.
constexpr double kStreamQueue = 1024;

bool suits_a_graph(const Program& program) {
  double launches = 0;
  for (const Dispatch& dispatch : program.dispatches) {
    double runs = 1;
    for (uint64_t turns : dispatch.loops) runs *= turns;
    launches += runs;
  }
  return kFewestInGraph <= launches && launches <= kMostInGraph &&
         (program.scratch_size <= kSteadyScratchBytes || launches > kStreamQueue);
}

// XLA's scratch may move from call to call, and then nearly every node of a graph must be updated.
// This never moves. A stream's graphs can share it, since each runs whole before the next starts.
class SteadyScratch {
 public:
  // Null if the GPU has no room outside XLA's pool.
  char* of(void* stream, const Driver& driver) {
    std::lock_guard<std::mutex> lock(mutex_);
    auto [found, is_new] = by_stream_.try_emplace(stream, nullptr);
    char* memory = nullptr;
    if (is_new && driver.cuMemAlloc(&memory, kSteadyScratchBytes) == 0) found->second = memory;
    return found->second;
  }

 private:
  std::mutex mutex_;
  std::map<void*, char*> by_stream_;
};

class CudaExecutable : public Executable {
 public:
  CudaExecutable(const Driver& driver, SteadyScratch& steady, const Program& program,
                 std::vector<void*> kernels)
      : driver_(driver),
        steady_(steady),
        program_(program),
        kernels_(std::move(kernels)),
        suits_a_graph_(suits_a_graph(program)) {}

  void run(const Call& call) const override {
    bool as_graph = suits_a_graph_ && call.instances.size() == 1;
    bool fits = program_.scratch_size <= kSteadyScratchBytes;
    char* scratch = as_graph && fits ? steady_.of(call.stream, driver_) : nullptr;
    if (!scratch && program_.scratch_size) scratch = call.allocate(program_.scratch_size);
    if (as_graph) return launch_graph({call, call.instances[0], scratch});
    for (const auto& starts : call.instances) launch_each({call, starts, scratch});
  }

 private:
  void launch_graph(const Addresses& addresses) const {
    void* stream = addresses.call.stream;
    std::lock_guard<std::mutex> lock(mutex_);
    auto found = graphs_.try_emplace(stream, driver_, program_, kernels_, addresses).first;
    found->second.launch(addresses, stream);
  }

  void launch_each(const Addresses& addresses) const {
    program_.for_each_dispatch([&](const Dispatch& dispatch) {
      Launch launch(kernels_[dispatch.kernel], dispatch, addresses);
      const KernelParameters& p = launch.parameters;
      driver_.check(
          driver_.cuLaunchKernel(p.function, p.grid[0], 1, 1, p.block[0], 1, 1, p.shared_bytes,
                                 addresses.call.stream, p.arguments, nullptr),
          "launch", program_.kernels[dispatch.kernel].name);
    });
  }

  const Driver& driver_;
  SteadyScratch& steady_;
  const Program& program_;
  std::vector<void*> kernels_;
  bool suits_a_graph_;
  mutable std::mutex mutex_;
  mutable std::map<void*, Graph> graphs_;  // by stream
};

class CudaExecutor : public Executor {
 public:
  explicit CudaExecutor(Compiler compile) : driver_(load_driver()), compile_(std::move(compile)) {}

  std::unique_ptr<Executable> load(const Program& program) override {
    auto functions = cache_.get_all(program.kernels, [&](const Kernel& k) { return build(k); });
    // The cache keeps them for the life of the process.
    std::vector<void*> kernels;
    for (const auto& function : functions) kernels.push_back(function->handle);
    return std::make_unique<CudaExecutable>(driver_, steady_, program, std::move(kernels));
  }

  bool runs_on_stream() const override { return true; }

 private:
  std::shared_ptr<Function> build(const Kernel& kernel) const {
    auto function = std::make_shared<Function>();
    function->image = compile_(kernel);
    void* library = nullptr;
    driver_.check(driver_.cuLibraryLoadData(&library, function->image.data(), nullptr, nullptr, 0,
                                            nullptr, nullptr, 0),
                  "load", kernel.name);
    // Named after the kernel, so that profilers tell them apart.
    std::string entry = "jmo_" + kernel.name;
    driver_.check(driver_.cuLibraryGetKernel(&function->handle, library, entry.c_str()), "find",
                  entry);
    return function;
  }

  Driver driver_;
  Compiler compile_;
  KernelCache<Function> cache_;
  SteadyScratch steady_;
};

}  // namespace

std::unique_ptr<Executor> make_executor(Compiler compile) {
  return std::make_unique<CudaExecutor>(std::move(compile));
}

}  // namespace jmo::cuda
