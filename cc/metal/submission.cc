#include "metal/submission.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace jmo::metal {
namespace {

// The GPU starts on this many dispatches while the rest are encoded.
constexpr uint64_t kEarlyDispatches = 50;

}  // namespace

Submission::Submission(Device& device, uint64_t budget_microseconds)
    : device_(device), queue_(device.queue()), budget_(budget_microseconds) {}

Submission::~Submission() {
  // Metal aborts if an encoder is released open. A command buffer need never be committed.
  if (encoder_) encoder_->endEncoding();
  for (const Batch& batch : queued_) batch.commands->waitUntilCompleted();
}

MTL::ComputeCommandEncoder* Submission::encoder_for(std::string_view kernel,
                                                    const Dispatch& dispatch) {
  // No dispatch is free, and vmap can make millions of them.
  const uint64_t microseconds = std::max<uint64_t>(dispatch.microseconds, 1);
  bool is_early = !has_committed_ && dispatches_++ >= kEarlyDispatches && dispatch.starts_op;
  if (encoder_ && (is_early || next_.microseconds + microseconds > budget_)) commit();
  if (!encoder_) {
    open();
    next_.starts_op = dispatch.starts_op;
  }
  next_.kernels.insert(kernel);
  next_.microseconds += microseconds;
  return encoder_;
}

// The encoder is serial.
void Submission::open() {
  next_.commands = queue_->commandBuffer();
  encoder_ = next_.commands ? next_.commands->computeCommandEncoder() : nullptr;
  if (!encoder_) throw std::runtime_error("Metal could not start a command buffer");
}

void Submission::commit() {
  await_queued(next_.starts_op ? 1 : 0);
  std::exchange(encoder_, nullptr)->endEncoding();
  queued_.push_back(std::exchange(next_, {}));
  queued_.back().commands->commit();
  has_committed_ = true;
}

void Submission::await_queued(size_t left) {
  while (queued_.size() > left) {
    Batch batch = std::move(queued_.front());
    queued_.pop_front();
    batch.commands->waitUntilCompleted();
    if (batch.commands->status() == MTL::CommandBufferStatusCompleted) continue;
    device_.retire_queue();
    throw_failure(batch);
  }
}

void Submission::finish() {
  if (encoder_) commit();
  await_queued(0);
}

void Submission::throw_failure(const Batch& batch) {
  std::string text = "while running";
  const char* separator = " ";
  for (std::string_view kernel : batch.kernels) {
    text.append(std::exchange(separator, ", ")).append(kernel);
  }
  NS::Error* error = batch.commands->error();
  const std::string reason = describe(error);
  text += ": " + reason;
  // The driver's own causes may come under the code for an internal error, named only in the text.
  auto says = [&](const char* words) { return reason.find(words) != std::string::npos; };
  auto is = [&](NS::Integer code) { return error && error->code() == code; };

  // Metal makes a command buffer's memory resident only when it runs, so that too can run out.
  if (is(MTL::CommandBufferErrorOutOfMemory) || says("Insufficient Memory")) {
    throw OutOfMemory("out of GPU memory " + text + ". Use a smaller batch or model");
  }
  if (is(MTL::CommandBufferErrorTimeout) || says("Impacting Interactivity")) {
    text += ". macOS stops GPU work that runs for long, above all while the display is on. ";
    text += "This command buffer was estimated at " + std::to_string(batch.microseconds / 1000) +
            " ms: lower JAX_METAL_OPS_COMMAND_BUFFER_MS, or let the display sleep";
  } else if (says("Ignored (for causing prior")) {
    text += ". macOS is refusing GPU work because of earlier failures: restart this process";
  }
  throw std::runtime_error("the GPU failed " + text);
}

}  // namespace jmo::metal
