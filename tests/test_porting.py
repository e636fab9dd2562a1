"""The manual's ports of MLX's functions give MLX's results."""

import re
from pathlib import Path

import numpy as np
import pytest

mx = pytest.importorskip("mlx.core")


@pytest.fixture(scope="module")
def ports():
    page = (Path(__file__).parents[1] / "docs/porting.md").read_text()
    namespace = {}
    exec("".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)), namespace)
    return namespace


def uniform(*shapes):
    rng = np.random.default_rng(0)
    return [rng.uniform(0.1, 0.5, shape).astype(np.float32) for shape in shapes]


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, np.array(theirs), rtol=1e-4, atol=1e-5)


def test_attention(ports):
    arrays = uniform((1, 4, 3, 16), (1, 2, 7, 16), (1, 2, 7, 16))
    theirs = mx.fast.scaled_dot_product_attention(*map(mx.array, arrays), scale=2, mask="causal")
    assert_same(ports["causal_attention"](*arrays, 2), theirs)


def test_delta_rule(ports):
    arrays = uniform(*[(1, 5, 1, 8)] * 2, (1, 5, 2, 4), *[(1, 5, 2)] * 2, (1, 2, 4, 8))
    theirs = mx.fast.gated_delta_update(*map(mx.array, arrays))
    for pair in zip(ports["gated_delta_update"](*arrays), theirs, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("traditional", [False, True])
def test_rope(ports, traditional):
    (x,) = uniform((2, 2, 3, 16))
    theirs = mx.fast.rope(mx.array(x), 8, traditional=traditional, base=100, scale=1, offset=4)
    assert_same(ports["rope"](x, 8, traditional, 100.0, 4), theirs)
