"""Each fault gives an error that names its cause, or the staging path. Then the next call works."""

import contextlib
import os
import signal

import jax
import numpy as np
import pytest
from metal.on_double.calls import (
    ALLOCATE,
    COMPILE,
    PAGE,
    WRAP,
    add,
    assert_adds,
    chain,
    in_pages,
    new_plan,
    numbers,
    unseen_source,
)

import jax_metal_ops as jmo
from jax_metal_ops.runtime.native import library

# XLA reports a failure as one or the other, by the path that the call took.
ERRORS = (jax.errors.JaxRuntimeError, ValueError)


@pytest.fixture(autouse=True)
def started(double):
    new_plan()
    double.take("messages")


def assert_fails_then_works(double, reason, count=100, **options):
    with pytest.raises(ERRORS, match=f"jax-metal-ops: {reason}"):
        assert_adds(chain(**options), count=count)
    assert double.leaks() == {}
    double.heal()
    assert_adds(chain(**options), count=count)


@pytest.mark.parametrize("refusals", [{}, {"times": 1}, {"skip": 1}], ids=["all", "first", "later"])
@pytest.mark.parametrize(
    ("fault", "length"), [(WRAP, 0), ("short wrap", 0), ("short wrap", 64), ("moved wrap", 0)]
)
def test_what_metal_will_not_wrap_is_staged(double, fault, length, refusals):
    pages, (x,) = in_pages((PAGE + 64, PAGE + 464))
    before = pages.copy()

    def function(x, state):
        plan = new_plan()
        y, state = plan.output_like(x), plan.inout(state)
        add(plan, plan.input(x), y, 5)
        add(plan, state.rows(0, 10), state.rows(0, 10), 7)
        return plan.run((y, state))

    double.inject(fault, length, **refusals)
    y, state = jax.jit(function)(x, numbers())
    np.testing.assert_array_equal(y, np.asarray(x) + 5)
    np.testing.assert_array_equal(state, numbers() + 7 * (numbers() < 10))
    np.testing.assert_array_equal(pages, before)


def test_a_false_wrap_of_a_pinned_array_is_not_kept(double):
    _, (x,) = in_pages((64, 464))
    double.inject("short wrap")
    with jmo.pinned(x):
        np.testing.assert_array_equal(chain()(x), np.asarray(x) + 2)
        assert double.leaks() == {}


def test_pages_past_the_longest_buffer_are_staged(double):
    double.inject("maxBufferLength", PAGE - 1)
    assert_adds(chain())
    assert not double.sent()[WRAP]


@pytest.mark.parametrize(("costs", "what"), [([1], "an array"), ([1, 1], "scratch")])
def test_memory_past_the_longest_buffer(double, costs, what):
    double.inject("maxBufferLength", 2**20)
    reason = f"{what} of 2097152 bytes is past this GPU's limit of 1048576"
    with pytest.raises(ERRORS, match=reason):
        assert_adds(chain(costs), count=2**19)
    assert_adds(chain())


@pytest.mark.parametrize(("fault", "count"), [(ALLOCATE, 153_600), ("hollow buffer", 163_840)])
def test_out_of_memory(double, fault, count):
    double.inject(fault)
    assert_fails_then_works(double, f"out of GPU memory for scratch of {4 * count} bytes", count)


def fill_the_pool(double):
    """Staging borrows a buffer for each array. Returns how many of Metal's own buffers live."""
    double.inject(WRAP)
    assert_adds(chain())
    double.heal()
    return double.take("living").count("MTLBuffer")


def test_idle_buffers_make_way_for_a_new_one(double):
    assert fill_the_pool(double) >= 4
    double.inject(ALLOCATE, times=1)
    assert_adds(chain(), count=174_080)
    # The placeholder, and the new scratch.
    assert double.take("living").count("MTLBuffer") == 2


@pytest.mark.parametrize("which", [0, 1], ids=["first", "last"])
@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("MTLCommandBufferErrorOutOfMemory", "No room"),
        ("MTLCommandBufferErrorInternal", "Insufficient Memory (00000008)"),
    ],
)
def test_out_of_memory_at_commit_says_so_and_empties_the_pool(double, which, code, text):
    assert fill_the_pool(double) >= 4
    double.inject("execution", double.enums[code], text, skip=which, times=1)
    with pytest.raises(ERRORS, match=r"RESOURCE_EXHAUSTED: .* GPU memory while running add: "):
        assert_adds(chain([90_000] * 2))
    assert double.take("living").count("MTLBuffer") == 1
    assert_adds(chain([90_000] * 2))


@pytest.mark.parametrize(
    ("selector", "text", "reason"),
    [
        (COMPILE, "line 3: no such type", "Metal could not compile it: line 3: no such type"),
        (COMPILE, "", "Metal could not compile it: Metal gave no reason"),
        ("newFunctionWithName:", "", "Metal finds no such kernel"),
        (
            "newComputePipelineStateWithFunction:error:",
            "Compiler ran out of registers",
            "Metal could not make a pipeline: Compiler ran out of registers",
        ),
    ],
)
def test_compilation_fails(double, selector, text, reason):
    double.inject(selector, text=text)
    assert_fails_then_works(double, f"kernel add: {reason}", source=unseen_source())


def test_a_real_error_in_the_source_keeps_its_line():
    with pytest.raises(ERRORS, match=r"(?s)kernel add: .*:6:.*amoumt"):
        assert_adds(chain(source=unseen_source().replace("+ amount", "+ amoumt")))


def test_function_constants_are_specialised_or_refused(double):
    double.inject("function constants", 1)
    double.inject("newFunctionWithName:constantValues:error:", text="flag is required", times=1)
    source = unseen_source()
    with pytest.raises(ERRORS, match="function constants are unset: flag is required"):
        assert_adds(chain(source=source))
    assert_adds(chain(source=source))


@pytest.mark.parametrize(
    ("selector", "value", "reason"),
    [
        (
            "maxTotalThreadsPerThreadgroup",
            32,
            "64 threads a threadgroup, but this GPU allows it 32",
        ),
        ("staticThreadgroupMemoryLength", 32784, "32784 bytes of threadgroup memory, .* 32768"),
        ("threadExecutionWidth", 64, "simdgroups of 32 threads, but this GPU's have 64"),
    ],
)
def test_a_pipeline_past_its_limits(double, selector, value, reason):
    double.inject(selector, value)
    assert_fails_then_works(double, f"kernel add: it needs {reason}")


TOO_LONG = "macOS stops GPU work that runs for long.*estimated at 90 ms.*COMMAND_BUFFER_MS"


@pytest.mark.parametrize("which", [0, 1], ids=["first", "last"])
@pytest.mark.parametrize(
    ("code", "text", "reason"),
    [
        ("MTLCommandBufferErrorInternal", "GPU Address Fault", "GPU Address Fault(?!.*macOS)"),
        ("MTLCommandBufferErrorInternal", "", "Metal gave no reason"),
        ("MTLCommandBufferErrorTimeout", "GPU Timeout", f"GPU Timeout. {TOO_LONG}"),
        ("MTLCommandBufferErrorInternal", "Impacting Interactivity", f".*{TOO_LONG}"),
    ],
)
def test_a_command_buffer_fails(double, which, code, text, reason):
    double.inject("execution", double.enums[code], text, skip=which, times=1)
    assert_fails_then_works(
        double, f"the GPU failed while running add: {reason}", costs=[90_000] * 2
    )


def test_work_that_is_ignored_on_a_new_queue_too_advises_a_restart(double):
    text = "Ignored (for causing prior/excessive GPU errors)"
    double.inject("execution", double.enums["MTLCommandBufferErrorInternal"], text)
    for _ in range(2):
        with pytest.raises(ERRORS, match="because of earlier failures: restart this process"):
            assert_adds(chain())
    assert double.sent()["newCommandQueue"]
    double.heal()
    assert_adds(chain())


def test_nothing_runs_after_a_command_buffer_fails(double):
    double.inject("execution", text="Hung", skip=1, times=1)
    with pytest.raises(ERRORS, match="Hung"):
        assert_adds(chain([90_000] * 5))
    assert len(double.sent()["commit"]) == 2


@pytest.mark.parametrize("selector", ["commandBuffer", "computeCommandEncoder"])
def test_work_in_flight_is_awaited_when_the_rest_cannot_start(double, selector):
    double.inject(selector, skip=1)
    assert_fails_then_works(double, "Metal could not start a command buffer", costs=[90_000] * 2)


def test_no_command_queue(double):
    double.inject("execution", times=1)
    with pytest.raises(ERRORS, match="the GPU failed"):
        assert_adds(chain())
    double.inject("newCommandQueue")
    assert_fails_then_works(double, "Metal could not make a command queue")


def in_a_fork(double, action):
    """How many messages `action` sent in a forked child, and its error."""
    double.take("messages")
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        # A child that deadlocks must not hang the tests.
        signal.alarm(300)
        outcome = "no error"
        try:
            action()
        except Exception as error:
            outcome = error
        finally:
            os.write(writer, f"{len(double.take('messages'))} messages, {outcome}".encode())
            os._exit(0)
    os.close(writer)
    with open(reader) as report:
        text = report.read()
    os.waitpid(child, 0)
    return text


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_before_it_touches_metal(double):
    x, function = jax.device_put(numbers()), chain()
    assert_adds(lambda _: function(x))
    assert in_a_fork(double, lambda: function(x).block_until_ready()).startswith(
        "0 messages, INTERNAL: jax-metal-ops: Metal does not survive fork()"
    )
    for start in (library.start_metal, library.metal_device_name):
        assert in_a_fork(double, start).startswith("0 messages, Metal does not survive fork()")
    assert_adds(function)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_ends_a_pin_without_touching_metal(double):
    _, (x,) = in_pages((64, 464))
    with contextlib.ExitStack() as pins:
        pins.enter_context(jmo.pinned(x))
        chain()(x).block_until_ready()
        assert double.leaks() == {"MTLBuffer(wrap)": 1}
        assert in_a_fork(double, pins.close) == "0 messages, no error"
