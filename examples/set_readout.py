"""Trains a tiny model to answer four questions about a state in one pass, and tests it.

Given a new folder, it saves the model there with a file of questions for `jax-metal-ops decide`.
"""

import argparse
import json
import random
import sys
from pathlib import Path

from flax import nnx

from jax_metal_ops import models

NAMES = ("Ann", "Bob", "Eva", "Gus", "Joe", "Kim", "Max", "Pat")
ROOMS = [1, 2, 3, 4, 5, 6]
WORDS = [*NAMES, *map(str, ROOMS), "Where", "is", "in", "Answer", *",?-:", "unknown"]
STEPS, BATCH_SIZE, HELD_OUT = 1000, 8, 250
CONFIG = models.HybridConfig(
    vocab_size=len(WORDS),
    hidden_size=48,
    mlp_size=32,
    mixers=("gdn", "attention"),
    norm_places=("both", "both"),
    zero_centered_norms=True,
    attention_gate="head",
)


def word_tokenizer() -> models.Tokenizer:
    """Its rows are half as long as those of `models.byte_tokenizer()`."""
    vocabulary = {word: id for id, word in enumerate(WORDS)}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "unknown"},
    }
    return models.Tokenizer({"tokenizer.json": json.dumps(definition)})


def make_records(count: int, rng: random.Random) -> list[dict]:
    """Four people, each in a different room. A guess among those rooms is right one time in 4."""
    records = {}
    while len(records) < count:
        rooms = dict(zip(rng.sample(NAMES, 4), rng.sample(ROOMS, 4), strict=True))
        # No two records hold the same facts, even in another order.
        records[frozenset(rooms.items())] = {
            "state": ", ".join(f"{name} in {room}" for name, room in rooms.items()),
            "questions": [
                {"question": f"Where is {name}?", "options": ROOMS, "answer": rooms[name]}
                for name in rng.sample(list(rooms), 4)
            ],
        }
    return list(records.values())


def show_progress(report: models.StepReport) -> None:
    if report.step % 100 == 0:
        print(f"step {report.step}: loss {report.loss:.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    if (folder := parser.parse_args().folder) and folder.exists():
        parser.error(f"{folder} exists: name a new folder")
    records = make_records(HELD_OUT + STEPS * BATCH_SIZE, random.Random(0))
    held_out, training = records[:HELD_OUT], records[HELD_OUT:]
    model, tokenizer = models.HybridLM(CONFIG, rngs=nnx.Rngs(0)), word_tokenizer()
    models.train_readout(
        model,
        tokenizer,
        training,
        steps=STEPS,
        batch_size=BATCH_SIZE,
        learning_rate=5e-3,
        on_step=show_progress,
    )

    decided = models.decide_all(model, tokenizer, held_out)
    right = [
        decision.answer == str(question["answer"])
        for record, decisions in zip(held_out, decided, strict=True)
        for question, decision in zip(record["questions"], decisions, strict=True)
    ]
    accuracy = sum(right) / len(right)
    print(
        f"{accuracy:.1%} of {len(right):,} held-out questions are right; guessing gets 25% at most"
    )
    if folder:
        models.save_pretrained(model, folder)
        tokenizer.save(folder)
        (folder / "questions.json").write_text(json.dumps(held_out[0], indent=2))
    sys.exit(accuracy <= 0.9)
