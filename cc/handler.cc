#include "handler.h"

#include <atomic>
#include <new>
#include <stdexcept>
#include <system_error>

#include "executor.h"
#include "xla/ffi/api/ffi.h"

namespace jmo {
namespace {

namespace ffi = xla::ffi;

// The CUDA plugin has an FFI registry of its own, which hands out its own type ids.
template <bool OnStream>
struct Loaded {
  static inline ffi::TypeId id = {};
  static constexpr XLA_FFI_TypeInfo info = ffi::MakeTypeInfo<Loaded>();

  Program program;
  std::unique_ptr<Executable> executable;
};

std::atomic<uint64_t> submissions{0};

ffi::Error to_error(const std::exception& failure) {
  if (dynamic_cast<const std::bad_alloc*>(&failure)) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jax-metal-ops: out of host memory");
  }
  bool is_system = dynamic_cast<const std::system_error*>(&failure);
  std::string prefix = is_system ? "jax-metal-ops: cannot start a thread: " : "jax-metal-ops: ";
  auto code = dynamic_cast<const OutOfMemory*>(&failure) ? ffi::ErrorCode::kResourceExhausted
                                                         : ffi::ErrorCode::kInternal;
  return ffi::Error(code, prefix + failure.what());
}

template <bool OnStream>
ffi::ErrorOr<std::unique_ptr<Loaded<OnStream>>> instantiate(std::string_view encoded) {
  try {
    auto loaded = std::make_unique<Loaded<OnStream>>();
    loaded->program = parse_program(encoded);
    Executor& executor = find_executor(loaded->program.executor);
    if (executor.runs_on_stream() != OnStream) {
      throw std::runtime_error("implementation '" + loaded->program.executor +
                               "' needs arrays on JAX's " +
                               (OnStream ? "cpu platform, but these are on a GPU"
                                         : "cuda platform, but these are on the cpu platform") +
                               "; move them with jax.device_put or jax.default_device");
    }
    loaded->executable = executor.load(loaded->program);
    return loaded;
  } catch (const std::exception& failure) {
    return ffi::Unexpected(to_error(failure));
  }
}

// XLA's buffers in the Program's order. An in-out operand is both an argument and a result.
std::vector<ffi::AnyBuffer> match_buffers(const Program& program, ffi::RemainingArgs args,
                                          ffi::RemainingRets rets) {
  std::vector<ffi::AnyBuffer> buffers;
  size_t arg_count = 0, ret_count = 0;
  for (const Operand& operand : program.operands) {
    arg_count += operand.role != Role::kOutput;
    ret_count += operand.role != Role::kInput;
    if (arg_count > args.size() || ret_count > rets.size()) break;
    buffers.push_back(operand.role == Role::kInput
                          ? args.get<ffi::AnyBuffer>(arg_count - 1).value()
                          : *rets.get<ffi::AnyBuffer>(ret_count - 1).value());
  }
  if (arg_count != args.size() || ret_count != rets.size()) {
    throw std::invalid_argument("the call and its Program differ in their number of arrays");
  }
  return buffers;
}

// Each vmap adds one leading axis to every array, of size 1 where the array is not mapped.
Call describe_call(const Program& program, const std::vector<ffi::AnyBuffer>& buffers) {
  auto mismatch = [](size_t operand) {
    return std::invalid_argument("array " + std::to_string(operand) +
                                 " does not have the shape that its Program was planned for");
  };
  Call call;
  std::vector<uint64_t> batch;
  for (size_t i = 0; i < buffers.size(); ++i) {
    auto shape = buffers[i].dimensions();
    if (shape.size() < program.operands[i].rank) throw mismatch(i);
    size_t mapped_axes = shape.size() - program.operands[i].rank;
    if (i == 0) batch.assign(mapped_axes, 1);
    if (mapped_axes != batch.size()) throw mismatch(i);
    uint64_t size = program.operands[i].size;
    for (size_t axis = 0; axis < mapped_axes; ++axis) {
      uint64_t length = shape[axis];
      if (length != 1 && batch[axis] != 1 && length != batch[axis]) throw mismatch(i);
      if (length != 1) batch[axis] = length;
      if (__builtin_mul_overflow(size, length, &size)) throw mismatch(i);
    }
    if (size != buffers[i].size_bytes()) throw mismatch(i);
    call.buffers.push_back({static_cast<char*>(buffers[i].untyped_data()), size});
  }

  uint64_t count = 1;
  for (uint64_t length : batch) count *= length;
  call.instances.assign(count, std::vector<uint64_t>(buffers.size(), 0));
  for (uint64_t instance = 0; instance < count; ++instance) {
    for (size_t i = 0; i < buffers.size(); ++i) {
      uint64_t rest = instance, stride = program.operands[i].size;
      for (size_t axis = batch.size(); axis-- > 0; rest /= batch[axis]) {
        uint64_t length = buffers[i].dimensions()[axis];
        if (length != 1) call.instances[instance][i] += rest % batch[axis] * stride;
        stride *= length;
      }
    }
  }
  return call;
}

template <bool OnStream>
ffi::Error execute(const Loaded<OnStream>& loaded, ffi::RemainingArgs args, ffi::RemainingRets rets,
                   void* stream, std::function<char*(uint64_t)> allocate) {
  try {
    Call call = describe_call(loaded.program, match_buffers(loaded.program, args, rets));
    call.stream = stream;
    call.allocate = std::move(allocate);
    if (call.instances.empty()) return ffi::Error::Success();
    submissions.fetch_add(1, std::memory_order_relaxed);
    loaded.executable->run(call);
    return ffi::Error::Success();
  } catch (const std::exception& failure) {
    return to_error(failure);
  }
}

ffi::Error execute_on_host(Loaded<false>* loaded, ffi::RemainingArgs args,
                           ffi::RemainingRets rets) {
  return execute(*loaded, args, rets, nullptr, nullptr);
}

ffi::Error execute_on_stream(Loaded<true>* loaded, ffi::RemainingArgs args, ffi::RemainingRets rets,
                             void* stream, ffi::ScratchAllocator scratch) {
  return execute(*loaded, args, rets, stream, [&](uint64_t size) {
    // XLA refuses to promise more alignment than this.
    if (auto memory = scratch.Allocate(size, 16)) return static_cast<char*>(*memory);
    throw OutOfMemory("out of GPU memory for " + std::to_string(size) + " bytes of scratch");
  });
}

template <bool OnStream>
auto bind_call() {
  return ffi::Ffi::Bind().Ctx<ffi::State<Loaded<OnStream>>>().RemainingArgs().RemainingRets();
}

auto bind_program() { return ffi::Ffi::BindInstantiate().Attr<std::string_view>("program"); }

XLA_FFI_DEFINE_HANDLER(kInstantiateOnHost, instantiate<false>, bind_program());
XLA_FFI_DEFINE_HANDLER(kInstantiateOnStream, instantiate<true>, bind_program());
XLA_FFI_DEFINE_HANDLER(kExecuteOnHost, execute_on_host, bind_call<false>());
XLA_FFI_DEFINE_HANDLER(
    kExecuteOnStream, execute_on_stream,
    bind_call<true>().Ctx<ffi::PlatformStream<void*>>().Ctx<ffi::ScratchAllocator>());

}  // namespace

uint64_t submission_count() { return submissions; }

HandlerStages handler_stages(bool on_stream) {
  if (on_stream)
    return {kInstantiateOnStream, kExecuteOnStream, &Loaded<true>::id, &Loaded<true>::info};
  return {kInstantiateOnHost, kExecuteOnHost, &Loaded<false>::id, &Loaded<false>::info};
}

}  // namespace jmo
