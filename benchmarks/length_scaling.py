"""Prints how each op's time with its gradient grows at ten times the length.

python benchmarks/length_scaling.py [LENGTH]
"""

import sys

from jax_metal_ops.bench.measure import Trial
from jax_metal_ops.bench.workloads import Size, workloads
from jax_metal_ops.runtime.choice import implementation_in_use

length = int(sys.argv[1]) if sys.argv[1:] else 1024
implementation = implementation_in_use()
short, long = (workloads(Size(4, n, 1, window=512), "bfloat16") for n in (length, 10 * length))
print(f"{implementation}: forward + backward ms at lengths {length} and {10 * length}")
for pair in zip(short, long, strict=True):
    if pair[0].backward:
        few, many = (Trial(w, implementation, with_peers=False).run().ours for w in pair)
        before, after = few.forward_backward.ms, many.forward_backward.ms
        print(f"{pair[0].name:<20}{before:10.3f}{after:10.3f}{after / before:7.1f}x", flush=True)
