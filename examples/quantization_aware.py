"""Training with MXFP4 in the loop, against rounding the same model after it has trained.

For each seed, one model trains unquantised and is then copied. The copies take their last steps on
the same batches, one with quantisation and one without.
"""

import sys
import tempfile
from pydoc_data.topics import topics

import jax
import numpy as np
from flax import nnx

from jax_metal_ops import models

CONFIG = models.HybridConfig(hidden_size=32, mlp_size=64, mixers=["conv", "attention"])
MXFP4 = {"weights": "mxfp4", "qk": "mxfp4"}
SEEDS = (0, 1, 2)
FIRST_STEPS, LAST_STEPS = 300, 100

# Python's own help text, without its repeated paragraphs. It is too long to be learned by heart.
paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
held_out, training = (
    np.frombuffer("\n\n".join(part).encode(), np.uint8)
    for part in (paragraphs[::10], [text for i, text in enumerate(paragraphs) if i % 10])
)


def held_out_losses(seed: int) -> list[float]:
    plain = models.HybridLM(CONFIG, rngs=nnx.Rngs(seed))
    models.train(plain, training, steps=FIRST_STEPS, batch_size=8, seed=seed)
    aware = nnx.clone(plain)
    models.set_quantization(aware, **MXFP4)
    for model in (plain, aware):
        # New batches, at the rate where the first run ended.
        models.train(
            model, training, steps=LAST_STEPS, batch_size=8, learning_rate=1e-3, seed=100 + seed
        )
    rounded = nnx.clone(plain)
    models.set_quantization(rounded, **MXFP4)
    return [models.validation_loss(model, held_out) for model in (plain, rounded, aware)]


def show(label: str, cells: list[str]) -> None:
    print(f"{label:<8}" + "".join(f"{cell:>20}" for cell in cells), flush=True)


print("Held-out loss in nats a byte, with MXFP4 weights, queries and keys")
show("", ["not quantised", "quantised after", "trained quantised"])
rows = []
with tempfile.TemporaryDirectory() as folder:
    # Nine runs then compile two training steps between them.
    jax.config.update("jax_compilation_cache_dir", folder)
    for seed in SEEDS:
        rows.append(held_out_losses(seed))
        show(f"seed {seed}", [f"{loss:.4f}" for loss in rows[-1]])
_, after, aware = means = np.mean(rows, axis=0)
show("mean", [f"{loss:.4f}" for loss in means])
if not aware < after:
    sys.exit("training with quantisation did not give the lower loss")
