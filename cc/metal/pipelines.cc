#include "metal/pipelines.h"

#include <numeric>
#include <stdexcept>

namespace jmo::metal {
namespace {

std::runtime_error kernel_error(const Kernel& kernel, const std::string& reason) {
  return std::runtime_error("kernel " + kernel.name + ": " + reason);
}

Owned<MTL::Function> find_function(MTL::Library* library, const Kernel& kernel) {
  NS::String* name = to_ns_string(kernel.name);
  auto function = own(library->newFunction(name));
  if (!function) throw kernel_error(kernel, "Metal finds no such kernel in its source");
  NS::Dictionary* constants = function->functionConstantsDictionary();
  if (!constants || constants->count() == 0) return function;

  // Metal aborts on a function that has constants and was never specialised, even with no values.
  auto no_values = own(MTL::FunctionConstantValues::alloc()->init());
  NS::Error* error = nullptr;
  function = own(library->newFunction(name, no_values.get(), &error));
  if (!function) throw kernel_error(kernel, "its function constants are unset: " + describe(error));
  return function;
}

}  // namespace

Owned<MTL::Library> Pipelines::compile(const Kernel& kernel) const {
  auto options = own(MTL::CompileOptions::alloc()->init());
  // 3.1 is the first version with bfloat, and 4.0 the first with tensor operations.
  bool uses_tensor_units = kernel.source->rfind("#define JMO_TENSOR_UNITS", 0) == 0;
  options->setLanguageVersion(uses_tensor_units ? MTL::LanguageVersion4_0 : MTL::LanguageVersion3_1);
  // Fast math assumes that there is no NaN or infinity, and masks rely on both.
  options->setFastMathEnabled(false);
  NS::Error* error = nullptr;
  // Warnings also set `error`, so only the result tells of failure.
  auto library = own(device_->newLibrary(to_ns_string(*kernel.source), options.get(), &error));
  if (library) return library;
  const char* hint = uses_tensor_units ? "\nJAX_METAL_OPS_TENSOR_UNITS=0 does without Metal 4" : "";
  throw kernel_error(kernel, "Metal could not compile it: " + describe(error) + hint);
}

Owned<MTL::ComputePipelineState> Pipelines::build(const Kernel& kernel) {
  auto pool = open_autorelease_pool();
  auto library = libraries_.get({kernel.source, "", ""}, [&](auto&) { return compile(kernel); });
  auto function = find_function(library.get(), kernel);
  NS::Error* error = nullptr;
  auto pipeline = own(device_->newComputePipelineState(function.get(), &error));
  if (!pipeline) throw kernel_error(kernel, "Metal could not make a pipeline: " + describe(error));
  return pipeline;
}

std::vector<Owned<MTL::ComputePipelineState>> Pipelines::get(const std::vector<Kernel>& kernels) {
  return pipelines_.get_all(kernels, [&](const Kernel& kernel) { return build(kernel); });
}

void Pipelines::check_limits(const Dispatch& dispatch, const Kernel& kernel,
                             const MTL::ComputePipelineState* pipeline) const {
  if (uint64_t width = pipeline->threadExecutionWidth(); width != kSimdWidth) {
    throw kernel_error(
        kernel, "it needs simdgroups of 32 threads, but this GPU's have " + std::to_string(width));
  }
  auto limit = [&](const char* what, uint64_t needed, uint64_t allowed) {
    if (needed <= allowed) return;
    throw kernel_error(kernel, "it needs " + std::to_string(needed) + " " + what +
                                   ", but this GPU allows it " + std::to_string(allowed));
  };
  // This falls as a kernel uses more registers.
  limit("threads a threadgroup", volume(dispatch.threadgroup),
        pipeline->maxTotalThreadsPerThreadgroup());
  const auto& lengths = dispatch.threadgroup_memory;
  limit("bytes of threadgroup memory",
        std::accumulate(lengths.begin(), lengths.end(), pipeline->staticThreadgroupMemoryLength()),
        device_->maxThreadgroupMemoryLength());
}

}  // namespace jmo::metal
