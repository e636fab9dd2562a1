"""A sample of what a byte-level model writes."""

from jax_metal_ops.models import HybridLM, generate

_TEMPERATURE = 0.7


def sample_bytes(model: HybridLM, first: int, length: int, context: int, seed: int) -> bytes:
    """`length` bytes that follow the byte `first`.

    The model has never seen more than `context` bytes at once. When its cache holds that many, it
    starts again from the last quarter of them.
    """
    text = [first]
    while len(text) <= length:
        prompt = text[-1 - context // 4 :]
        count = min(context - len(prompt), length - len(text)) + 1
        # Each restart needs noise of its own.
        own_seed = (seed + len(text) - 1) % 2**32
        new = generate(model, [prompt], count, _TEMPERATURE, seed=own_seed, max_length=context)
        text += new[0].tolist()
    return bytes(text[1:])
