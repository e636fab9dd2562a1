// Activations and their derivatives.
#pragma once

#include "lib/common.h"

// exp(-|x|). The fast functions are undefined at infinity, and this way cannot overflow.
METAL_FUNC float falloff(float x) { return fabs(x) > 104.0f ? 0.0f : fast::exp(-fabs(x)); }

METAL_FUNC float sigmoid(float x) {
  float small = falloff(x);
  return fast::divide(x < 0.0f ? small : 1.0f, 1.0f + small);
}

METAL_FUNC float silu(float x) { return x * sigmoid(x); }

METAL_FUNC float sigmoid_slope(float x) {
  float small = falloff(x);
  return fast::divide(small, (1.0f + small) * (1.0f + small));
}

METAL_FUNC float silu_slope(float x) { return sigmoid(x) + x * sigmoid_slope(x); }
