"""A config.json of absurd size is refused at once."""

import pytest
from checkpoints.folders import copy

from jax_metal_ops.models import load_pretrained


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be 1 to 4096"),
        ({"head_dim": 10**400}, "head_dim must be 1 to 1073741824"),
        ({"vocab_size": 10**9}, "past the limit of 2..24 an axis"),
    ],
)
def test_sizes(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        load_pretrained(copy("llama", tmp_path, **settings))


def test_nesting(tmp_path):
    (tmp_path / "config.json").write_text("[" * 100_000)
    with pytest.raises(ValueError, match="is not valid JSON"):
        load_pretrained(tmp_path)
