"""Writes a run, a checkpoint and an adapter in today's formats, which must always open.

When a format changes, add a folder and keep the old ones: python tests/stored_files.py NAME
"""

import contextlib
import signal
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import jax_metal_ops as jmo
from jax_metal_ops import models

STORED = Path(__file__).with_name("stored")
TOKENS = np.arange(200) ** 2 % 23
IDS = TOKENS[None, :6]
TRAINING = {"steps": 3, "batch_size": 2, "sequence_length": 8}
_SIZES = {"vocab_size": 24, "hidden_size": 8, "mlp_size": 8}
# Between them, every kind of weight.
CHECKPOINTS = {
    "every_mixer": models.HybridConfig(
        **_SIZES,
        mixers=("kda", "conv", "mla", "attention"),
        mlps=("moe", "swiglu", "swiglu", "swiglu"),
        norm_places=("input", "output", "input", "both"),
        windows=(None, None, None, 4),
        attention_gate="head",
        latent_dim=4,
        latent_query_dim=4,
        num_experts=3,
        shared_expert_size=8,
        shared_expert_gate=True,
        expert_selection_bias=True,
    ),
    "diffusion": models.HybridConfig(
        **_SIZES,
        mixers=("gdn", "attention"),
        attention_gate="channel",
        tie_embeddings=True,
        diffusion_block_size=4,
        diffusion_mask_token=23,
        quantize_weights="mxfp8",
    ),
}


def model_of_the_run(seed):
    config = models.HybridConfig(**_SIZES, mixers=("attention",))
    return models.HybridLM(config, rngs=nnx.Rngs(seed))


def logits(model):
    with jmo.default_implementation("xla"):
        return np.asarray(nnx.jit(lambda model: model(IDS))(model))


def _scramble(model, kind):
    """Weights that start as zeros or ones would hide a mix-up."""
    rng, weights = np.random.default_rng(0), nnx.state(model, kind)
    nnx.update(model, jax.tree.map(lambda w: w + rng.normal(0, 0.2, w.shape), weights))


def _stop(report):
    if report.step == 1:
        signal.raise_signal(signal.SIGINT)


def _write(folder):
    folder.mkdir(parents=True)
    expected = {}
    for name, config in CHECKPOINTS.items():
        model = models.HybridLM(config, rngs=nnx.Rngs(0))
        _scramble(model, nnx.Param)
        models.save_pretrained(model, folder / name)
        expected[name] = logits(model)
    models.add_lora(model, rank=2)
    _scramble(model, models.LoRAParam)
    models.save_adapter(model, folder / "adapter")
    expected["adapter"] = logits(model)

    with contextlib.suppress(KeyboardInterrupt):
        models.train(model_of_the_run(0), TOKENS, **TRAINING, out=folder / "run", on_step=_stop)
    for receipt in folder.rglob("commit_success.txt"):
        receipt.write_text("")  # Orbax puts the folder's path here.
    reports = models.train(model := model_of_the_run(0), TOKENS, **TRAINING).reports
    expected |= {"losses": [report.loss for report in reports], "run": logits(model)}
    np.savez(folder / "expected.npz", **expected)


if __name__ == "__main__":
    _write(STORED / sys.argv[1])
