#include "emulator/fiber.h"

#include <sys/mman.h>

#include <cstring>
#include <stdexcept>

// swapcontext takes some 200 ns, mostly in a system call, and a kernel switches once for each
// lane of each matrix multiply. This saves only the registers that a callee must preserve.
#ifdef __APPLE__
#define SWITCH_LABEL \
  ".private_extern _jmo_switch_fiber\n.globl _jmo_switch_fiber\n_jmo_switch_fiber:\n"
#else
#define SWITCH_LABEL ".hidden jmo_switch_fiber\n.globl jmo_switch_fiber\njmo_switch_fiber:\n"
#endif

#if defined(__x86_64__)
// Six registers, the return address, and a word that aligns the stack as a call would.
constexpr size_t kFrameWords = 8, kReturnWord = 6;
asm(".text\n.p2align 4\n" SWITCH_LABEL
    "pushq %rbp\npushq %rbx\npushq %r12\npushq %r13\npushq %r14\npushq %r15\n"
    "movq %rsp, (%rdi)\nmovq %rsi, %rsp\n"
    "popq %r15\npopq %r14\npopq %r13\npopq %r12\npopq %rbx\npopq %rbp\n"
    "ret\n");
#elif defined(__aarch64__)
constexpr size_t kFrameWords = 20, kReturnWord = 11;
asm(".text\n.p2align 4\n" SWITCH_LABEL
    "sub sp, sp, #160\n"
    "stp x19, x20, [sp]\nstp x21, x22, [sp, #16]\nstp x23, x24, [sp, #32]\n"
    "stp x25, x26, [sp, #48]\nstp x27, x28, [sp, #64]\nstp x29, x30, [sp, #80]\n"
    "stp d8, d9, [sp, #96]\nstp d10, d11, [sp, #112]\nstp d12, d13, [sp, #128]\nstp d14, d15, [sp, "
    "#144]\n"
    "mov x2, sp\nstr x2, [x0]\nmov sp, x1\n"
    "ldp x19, x20, [sp]\nldp x21, x22, [sp, #16]\nldp x23, x24, [sp, #32]\n"
    "ldp x25, x26, [sp, #48]\nldp x27, x28, [sp, #64]\nldp x29, x30, [sp, #80]\n"
    "ldp d8, d9, [sp, #96]\nldp d10, d11, [sp, #112]\nldp d12, d13, [sp, #128]\nldp d14, d15, [sp, "
    "#144]\n"
    "add sp, sp, #160\n"
    "ret\n");
#else
#error "The emulator's fibers support x86-64 and arm64."
#endif

namespace jmo::emulator {
namespace {

// msl/emulator.py refuses a function that needs over half of this.
constexpr size_t kStackBytes = 256 << 10;
// A whole page on every host, so that an overflow faults instead of changing another thread.
constexpr size_t kGuardBytes = 64 << 10;

}  // namespace

FiberStacks::FiberStacks(size_t count) : count_(count) {
  void* memory =
      mmap(nullptr, count * kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (memory == MAP_FAILED)
    throw std::runtime_error("out of memory for the emulator's thread stacks");
  memory_ = static_cast<char*>(memory);
  for (size_t i = 0; i < count; ++i) {
    if (mprotect(memory_ + i * kStackBytes, kGuardBytes, PROT_NONE) == 0) continue;
    munmap(memory_, count * kStackBytes);
    throw std::runtime_error("out of memory mappings for the emulator's thread stacks");
  }
}

FiberStacks::~FiberStacks() { munmap(memory_, count_ * kStackBytes); }

void* FiberStacks::prepare(size_t index, void (*start)()) {
  // Staggered, or the 32 lanes' frames would compete for the same cache sets.
  char* top = memory_ + (index + 1) * kStackBytes - index % 32 * 1216;
  void** frame = reinterpret_cast<void**>(top) - kFrameWords;
  std::memset(frame, 0, kFrameWords * sizeof(void*));
  frame[kReturnWord] = reinterpret_cast<void*>(start);
  return frame;
}

bool FiberStacks::holds(size_t index, const char* address) const {
  const char* base = memory_ + index * kStackBytes;
  return address >= base && address < base + kStackBytes;
}

}  // namespace jmo::emulator
