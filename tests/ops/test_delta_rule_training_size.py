"""KDA's pure-JAX gradients at a size where XLA:GPU miscompiles `jax.checkpoint`'s barrier."""

import jax
import pytest

from jax_metal_ops.bench.measure import Trial, distance
from jax_metal_ops.bench.workloads import SIZES, workloads
from jax_metal_ops.testing.compare import BOUNDS

# With a barrier, one row of this is right, and four rows have a wrong gradient of the keys.
KDA = next(w for w in workloads(SIZES["full"], "bfloat16") if w.name == "delta-rule-kda")


def with_gradients(implementation):
    @jax.jit
    def run(inputs, cotangents):
        outputs, pull_back = jax.vjp(KDA.function(implementation), *inputs)
        return [*outputs, *pull_back(cotangents)]

    return run


def test_the_pure_jax_form_has_no_barrier():
    trial = Trial(KDA, "xla")
    lowered = with_gradients("xla").lower(trial.inputs, trial.outputs)
    assert "optimization_barrier" not in lowered.as_text()


def test_the_pure_jax_form_agrees_with_the_kernels(target):
    if target.executor != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    arrays = Trial(KDA, "cuda").arrays()
    pure, kernels = (with_gradients(form)(*arrays) for form in ("xla", target))
    assert distance(pure, kernels) <= BOUNDS["bfloat16"][1]
