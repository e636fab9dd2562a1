// Arrays whose memory Python has promised to keep, so that their wraps can outlast a call.
#pragma once

#include "../executor.h"
#include "metal/api.h"

namespace jmo::metal {

class Pins {
 public:
  using Wrap = Owned<MTL::Buffer>;

  // Never destroyed, like the executor.
  static Pins& of_process();

  void pin(Span array);
  // Also drops every kept wrap that covers the array, whose address may then be reused.
  void unpin(Span array);

  // A wrap of `pages`, which hold `arrays`. If they are all pinned, it is made only once, and
  // Metal is asked to keep it resident.
  Wrap wrap(MTL::Device* device, Span pages, const std::vector<Span>& arrays,
            const std::function<Wrap()>& make);

 private:
  using Range = std::pair<const char*, uint64_t>;

  std::mutex mutex_;
  std::map<Range, int> pin_counts_;
  std::map<Range, Wrap> wraps_;
};

}  // namespace jmo::metal
