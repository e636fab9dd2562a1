"""The sizes that shaders/lib/ fixes, and rounding up."""

LANES = 32
FRAGMENT = 16


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def next_power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def previous_power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1
