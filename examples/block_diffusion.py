"""Trains a tiny block-diffusion model, then decodes by draft-and-verify beside plain decoding.

It exits with 1 unless the two give the same tokens, and drafting gains over 1.5 of them a round.
"""

import itertools
import sys
import time
from typing import Any

import numpy as np
from flax import nnx

from jax_metal_ops import models

PHRASES = (
    ("the heron", "an otter", "the miller", "one swan", "a ferryman", "my sister"),
    ("waits", "sleeps", "fishes", "listens", "shelters", "rests"),
    ("below the bridge", "near the mill", "under a willow", "in the marsh", "beside the pool"),
    ("at dawn.", "all winter.", "before the rain.", "until dusk.", "every morning."),
)
NEW_TOKENS = 48
MARK = 1.5


def decode(model: models.HybridLM, prompts: list[bytes], **options: Any) -> list[bytes]:
    """One prompt at a time, so that no row waits for another."""
    rows = [models.generate(model, [list(p)], NEW_TOKENS, **options)[0] for p in prompts]
    return [bytes(row.tolist()) for row in rows]


def measure(model: models.HybridLM, prompts: list[bytes], mode: str) -> tuple[list[bytes], float]:
    """The texts, and the tokens that a round gained."""
    gains: list[np.ndarray] = []
    decode(model, prompts[:1], mode=mode)  # Compiles.
    start = time.perf_counter()
    texts = decode(model, prompts, mode=mode, on_round=None if mode == "plain" else gains.append)
    seconds, gain = time.perf_counter() - start, float(np.mean(gains or 1))
    sample = (prompts[0] + b"|" + texts[0]).decode(errors="replace")
    print(f"{mode:>7}: {gain:.2f} tokens a round, {seconds:.2f} s, {sample!r}")
    return texts, gain


def main() -> int:
    sentences = [" ".join(parts).encode() for parts in itertools.product(*PHRASES)]
    np.random.default_rng(0).shuffle(sentences)
    held_out, text = sentences[:24], b" ".join(sentences[24:])

    # UTF-8 never uses the byte 255, so it can be the mask.
    config = models.HybridConfig(
        hidden_size=48,
        mlp_size=96,
        mixers=("gdn", "attention"),
        diffusion_block_size=8,
        diffusion_mask_token=255,
    )
    model = models.HybridLM(config, rngs=nnx.Rngs(0))
    tokens = np.frombuffer(text, np.uint8)
    reports = models.train(
        model, tokens, objective="block-diffusion", steps=600, batch_size=8, sequence_length=48
    ).reports
    print(f"loss: {reports[0].loss:.2f} to {reports[-1].loss:.2f} in {len(reports)} steps")

    prompts = [sentence[:16] for sentence in held_out]
    print(f"{NEW_TOKENS} new tokens for each of {len(prompts)} prompts:")
    plain, _ = measure(model, prompts, "plain")
    drafted, gain = measure(model, prompts, "draft")
    measure(model, prompts, "denoise")
    print(f"draft-and-verify gives greedy decoding's tokens: {drafted == plain}")
    print(f"it gains {gain:.2f} tokens a round; the mark is over {MARK}")
    return 0 if drafted == plain and gain > MARK else 1


if __name__ == "__main__":
    sys.exit(main())
