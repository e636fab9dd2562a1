#include "emulator/library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

namespace jmo::emulator {
namespace {

// dlopen takes only files, and takes a name that it has seen for the library that it has loaded.
void* open_image(const std::string& image) {
  static std::atomic<unsigned long> serial{0};
  const char* chosen = std::getenv("TMPDIR");
  std::string folder = chosen && *chosen ? chosen : "/tmp";
  std::string path = folder + "/jax-metal-ops-" + std::to_string(serial++) + "-XXXXXX";
  int descriptor = mkstemp(path.data());
  std::FILE* file = descriptor < 0 ? nullptr : fdopen(descriptor, "wb");
  bool written = file && std::fwrite(image.data(), 1, image.size(), file) == image.size();
  if (file && std::fclose(file) != 0) written = false;
  std::string reason = written ? "" : std::strerror(errno);
  void* handle = written ? dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr;
  if (written && !handle) reason = dlerror();
  if (descriptor >= 0) unlink(path.c_str());
  if (!handle) {
    throw std::runtime_error("the emulator could not load a kernel through " + folder + " (" +
                             reason + "); TMPDIR chooses that folder");
  }
  return handle;
}

const void* library_base(const void* address) {
  Dl_info info;
  return dladdr(address, &info) ? info.dli_fbase : nullptr;
}

}  // namespace

Library::Library(const std::string& image, const JmoHooks& hooks) : handle_(open_image(image)) {
  entry_ = reinterpret_cast<decltype(entry_)>(dlsym(handle_, "jmo_entry"));
  auto* slots = static_cast<JmoHooks*>(dlsym(handle_, "jmo_hooks"));
  if (!entry_ || !slots) {
    dlclose(handle_);
    throw std::runtime_error("a compiled kernel has no entry point");
  }
  *slots = hooks;
}

Library::~Library() { dlclose(handle_); }

bool Library::holds(const void* address) const {
  return library_base(address) == library_base(reinterpret_cast<const void*>(entry_));
}

}  // namespace jmo::emulator
