"""The sizes that shaders/lib/ fixes, and rounding up."""

LANES = 32
FRAGMENT = 16


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step
