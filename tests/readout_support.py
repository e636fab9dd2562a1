"""A tiny set-readout model with questions for it, and the readout as a plain float64 formula."""

import functools

import numpy as np
from nn import plain
from nn.harness import build

from jax_metal_ops.models import HybridConfig, HybridLM

CONFIG = HybridConfig(
    vocab_size=128,
    hidden_size=16,
    mlp_size=16,
    mixers=("attention", "conv", "attention"),
    windows=(None, None, 20),
    norm_places=("both", "both", "input"),
    zero_centered_norms=True,
    attention_gate="head",
)
MODEL = build(HybridLM, CONFIG)
RECORDS = [
    {
        "state": "a=1 b=2",
        "questions": [
            {"question": "a?", "options": ["x", "y", "z"], "answer": "z"},
            {"question": "b?", "options": ["one", "two"], "answer": "one", "id": "second"},
        ],
    },
    {"id": 7, "state": [1], "questions": [{"question": "c?", "options": [1, 2], "answer": 2}]},
]
# The same records as the model reads them, with the bytes that spell each option.
PROMPTS = [
    (
        "a=1 b=2",
        ("\n\na?\n- x\n- y\n- z\nAnswer:", [b"xX", b"yY", b"zZ"]),
        ("\n\nb?\nA. one\nB. two\nAnswer:", [b"A", b"B"]),
    ),
    ("[1]", ("\n\nc?\n- 1\n- 2\nAnswer:", [b"1", b"2"])),
]


def over_sets(causal, x, groups):
    """A token that sees a set is the last of a causal sequence of that set, in any order."""
    out = np.empty_like(x)
    for t, group in enumerate(groups):
        seen = [
            s for s, other in enumerate(groups) if s != t and (other in (0, group) or not group)
        ]
        order = np.array([*seen, t])
        out[t] = causal(x[order], order)[-1]
    return out


def plain_probabilities(w, prompt, temperature=1.0):
    state, *questions = prompt
    texts = [state, *(text for text, _ in questions)]
    groups = [group for group, text in enumerate(texts) for _ in text]
    norm = functools.partial(plain.norm, zero_centered=True)
    attend = functools.partial(plain.attention, num_heads=2, qk_norm="head", zero_centered=True)
    mixers = (
        lambda w, x: over_sets(lambda x, at: attend(w, x, positions=at), x, groups),
        plain.short_conv,
        functools.partial(attend, window=20),
    )
    x = w["embed"]["embedding"][list("".join(texts).encode())]
    for layer, mixer, is_sandwich in zip(w["layers"].values(), mixers, (1, 1, 0), strict=True):
        for name, module in (("mixer", mixer), ("mlp", plain.swiglu)):
            y = module(layer[name], norm(layer[f"{name}_norm"], x))
            x = x + (norm(layer[f"{name}_output_norm"], y) if is_sandwich else y)
    logits = norm(w["norm"], x) @ w["head"]["embedding"].T / temperature
    slots = np.cumsum([len(text) for text in texts])[1:] - 1
    return [
        plain.softmax(np.array([logits[slot, list(tokens)].max() for tokens in options]))
        for slot, (_, options) in zip(slots, questions, strict=True)
    ]


def plain_loss(w):
    chances = [p for prompt in PROMPTS for p in plain_probabilities(w, prompt)]
    return -np.mean([np.log(p[right]) for p, right in zip(chances, (2, 0, 1), strict=True)])
