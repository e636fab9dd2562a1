"""Fixtures that run a test on each implementation that this machine has."""

import os

import hypothesis
import jax
import jaxlib
import pytest

import jax_metal_ops as jmo
from jax_metal_ops.runtime.apple import emulated_device
from jax_metal_ops.runtime.device import APPLE, NVIDIA, TENSOR_UNITS
from jax_metal_ops.runtime.target import Target
from jax_metal_ops.testing.compare import device_for


def _keep_to_own_core():
    """XLA's idle threads spin, so workers that share every core slow each other severalfold."""
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    if worker and hasattr(os, "sched_setaffinity"):
        cores, workers = (
            sorted(os.sched_getaffinity(0)),
            int(os.environ["PYTEST_XDIST_WORKER_COUNT"]),
        )
        os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % workers :: workers] or cores)


_keep_to_own_core()
# Or the first worker would take three quarters of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tests hold the default tiles, whatever `bench --tune` has saved on this machine.
os.environ["JAX_METAL_OPS_TUNING"] = "0"
jax.config.update("jax_num_cpu_devices", 4)
# Small arrays spend their time in XLA's CPU compiler, and not in what it makes.
if jaxlib.__version__.startswith("0.10."):
    # The older emitters take half as long. A flag that XLA does not know would abort the process.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
pytest.register_assert_rewrite("support", "attention_support")

# Seeded, and quick unless --hypothesis-profile=long asks for more.
for profile, examples in (("long", 30), ("quick", 4)):
    hypothesis.settings.register_profile(
        profile,
        max_examples=examples,
        derandomize=True,
        deadline=None,
        phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
hypothesis.settings.load_profile("quick")

TARGETS = {
    "metal": Target("metal", APPLE),
    "cuda": Target("cuda", NVIDIA),
    "emulator": Target("emulator", emulated_device(), checked=True),
}


def pytest_addoption(parser):
    parser.addoption(
        "--implementations", help="comma-separated; the default is all that are usable"
    )


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("--implementations")
    # This also starts the executors, which a test that builds its own Plan relies on.
    usable = jmo.implementations()
    names = chosen.split(",") if chosen else usable
    targets = {name: TARGETS[name] for name in names if name != "xla"}
    implementations = {name: TARGETS.get(name, name) for name in names}
    tilings = dict(implementations)
    if "emulator" in names:
        tilings["emulator_with_nvidia_tiles"] = Target("emulator", NVIDIA, checked=True)
    if "emulator" in names and emulated_device() == APPLE:
        tilings["emulated_tensor_units"] = Target("emulator", TENSOR_UNITS, checked=True)
    choices = {"target": targets, "implementation": implementations, "tiling": tilings}
    for fixture, values in choices.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, values.values(), ids=list(values), indirect=True)


def _on_its_device(request):
    with jax.default_device(device_for(request.param)):
        yield request.param


@pytest.fixture
def target(request):
    """Each executor. The emulator has its checker on."""
    yield from _on_its_device(request)


@pytest.fixture
def implementation(request):
    """Each executor, and the pure-JAX form."""
    yield from _on_its_device(request)


@pytest.fixture
def tiling(request):
    """Each implementation, and in the emulator NVIDIA's tile tables and the tensor units."""
    yield from _on_its_device(request)


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def dtype(request):
    return jax.numpy.dtype(request.param)


@pytest.fixture
def on_xla():
    with jmo.default_implementation("xla"):
        yield
