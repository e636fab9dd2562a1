import dataclasses
import json

import jax
import numpy as np
import pytest

import jax_metal_ops as jmo
from jax_metal_ops.bench.contender import Contender, InJax
from jax_metal_ops.bench.measure import Trial
from jax_metal_ops.bench.workloads import SIZES, variants, workloads
from jax_metal_ops.cli import main
from jax_metal_ops.testing.samples import op_stems, samples


def by_name(size):
    return {w.name: w for make in (workloads, variants) for w in make(SIZES[size], "bfloat16")}


TINY, FULL = by_name("tiny"), by_name("full")


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr("jax_metal_ops.bench.contender._ROUND_SECONDS", 0)


def test_every_op_has_a_workload():
    ops = {case.op for stem in op_stems() for case in samples(stem, "float32")}
    assert ops == {workload.op for workload in TINY.values()}


def test_json_has_our_times_beside_each_peer(target, capsys):
    flags = ["--implementation", target.executor, "--size", "tiny", "--json", "--jobs", "2"]
    assert main(["bench", "attention-64", "delta-rule", "host", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    for result, name in zip(report["results"], ("XLA", "chunked pure JAX"), strict=True):
        peer = next(peer for peer in result["peers"] if peer["name"] == name)
        for which in ("forward", "forward_backward"):
            assert 0 < peer[which]["difference"] < 1e-2
            assert min(result["ours"][which]["ms"], peer[which]["ms"]) > 0
    assert min(report["roofline"][f"{unit}_per_second"] for unit in ("bytes", "flops")) > 0
    assert min(report["host_time"].values()) > 0


def test_a_variant_brings_its_base(capsys):
    flags = ["--size", "tiny", "--implementation", "xla", "--no-peers", "--jobs", "1"]
    assert main(["bench", "lin*-odd", *flags]) == 0
    *_, base, ours, _, variant = capsys.readouterr().out.splitlines()
    assert (base, ours.split()[0]) == ("linear  64x256 256x256", "xla")
    assert variant.startswith("  linear-odd") and variant.endswith("base: linear")


def test_a_peer_that_differs_or_fails_is_not_timed():
    def swiglu(a, b):
        return jmo.swiglu(a, b, implementation="xla")

    def forward_only(inputs, cotangents):
        return Contender(InJax(swiglu)(inputs, cotangents).forward, "it has none")

    peers = {
        "wrong": InJax(lambda a, b: 2 * swiglu(a, b)),
        "wrong gradient": InJax(lambda a, b: swiglu(a, jax.lax.stop_gradient(b))),
        "broken": InJax(lambda a, b: 1 / 0),
        "forward only": forward_only,
    }
    result = Trial(dataclasses.replace(TINY["swiglu"], peers=peers), "xla").run()
    wrong, gradient, broken, partial = result.peers
    assert result.failed
    for timing in (wrong.forward, gradient.forward_backward):
        assert (timing.wrong, timing.ms, timing.failure) == (True, None, "differs by 1")
    assert (broken.forward.failure, broken.forward.ms) == (
        "ZeroDivisionError: division by zero",
        None,
    )
    assert gradient.forward.ms and partial.forward.ms
    assert partial.forward_backward.failure == "it has none"
    assert not dataclasses.replace(result, peers=[broken, partial]).failed


def test_decoding_carries_its_state_and_counts_it_twice():
    workload = dataclasses.replace(TINY["delta-rule-decode"], peers={})
    trial = Trial(workload, "xla")
    inputs, _ = trial.arrays()
    step = workload.entrant("xla")(inputs, []).forward
    first = step()[1]
    expected = workload.function("xla")(*inputs[:-1], first)[1]
    np.testing.assert_allclose(step()[1], expected, atol=1e-6)
    assert first.is_deleted()
    assert 2 < trial.run().work["forward"].bytes / inputs[-1].nbytes < 2.1


def test_flops_count_only_the_visible_pairs():
    packed = TINY["attention-packed"]
    ids = packed.options["segment_ids"]
    assert packed.flops == 4 * 128 * np.tril(ids[:, :, None] == ids[:, None]).sum()
    assert TINY["attention-window"].flops == 4 * 128 * (np.tri(256) - np.tri(256, k=-32)).sum()
    ids = FULL["attention-packed"].options["segment_ids"]
    assert 230 < ids.size / (ids[:, -1] + 1).sum() < 280


def test_an_unknown_workload_is_one_line(capsys):
    assert main(["bench", "nonsense", "--size", "tiny"]) == 2
    assert "there is no workload 'nonsense'; choose from attention-64" in capsys.readouterr().err
