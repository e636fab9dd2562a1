"""Reads the settings of a config.json, and refuses by name those that are not supported."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax_metal_ops.nn.rope_scaling import ROPE_SCALINGS, RopeScaling
from jax_metal_ops.nn.settings import Settings


class Keys:
    """One JSON object. A null is read as a missing key, and a key with no default is required."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values, self.prefix = values, prefix
        self.check = Settings("config.json")
        # The defaults that have stood in for missing keys.
        self.defaults: dict[str, Any] = {}

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def spelled(self, *keys: str) -> str:
        """Whichever of these keys is present, or else the last."""
        return next((key for key in keys if key in self), keys[-1])

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self and default is None:
            raise ValueError(f"config.json: {self.prefix}{key} is missing")
        if key not in self.values and not isinstance(default, dict):
            self.defaults[key] = default
        return self.values[key] if key in self else default

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        size = self.check.within(self.prefix + key, self.get(key, default), least)
        return self.check.within(self.prefix + key, size, least, 2**30)

    def optional_size(self, key: str) -> int | None:
        return self.size(key) if key in self else None

    def number(self, key: str, default: float | None = None) -> float:
        return self.check.positive(self.prefix + key, self.get(key, default))

    def numbers(self, key: str, default: list[float]) -> list[float]:
        """As many as `default` has."""
        if len(found := self.entries(key, default)) != len(default):
            self.check.refuse(self.prefix + key, f"hold {len(default)} numbers", found)
        return [self.check.positive(self.prefix + key, number) for number in found]

    def nullable_size(self, key: str, default: int) -> int | None:
        """For a key whose null means none, where a missing one leaves the default."""
        return None if self.values.get(key, default) is None else self.size(key, default)

    def flag(self, key: str, default: bool = False) -> bool:
        """A null is false, as transformers reads it."""
        is_null = self.values.get(key, default) is None
        return not is_null and self.check.flag(self.prefix + key, self.get(key, default))

    def entries(self, key: str, default: Sequence[Any] | None = None) -> list[Any]:
        return self._typed(key, default, list, "a list")

    def nested(self, key: str) -> "Keys":
        return Keys(self._typed(key, {}, dict, "an object"), f"{self.prefix}{key}.")

    def per_layer(self, key: str, meanings: Mapping[str, Any], default: list[str]) -> list[Any]:
        """A list with a word for each layer, translated. `default` also gives its length."""
        words = self.entries(key, default)
        if len(words) != len(default):
            expected = f"have an entry for each of {len(default)} layers"
            self.check.refuse(self.prefix + key, expected, len(words))
        for layer, word in enumerate(words):
            Keys({f"{key}[{layer}]": str(word)}, self.prefix).only(f"{key}[{layer}]", *meanings)
        return [meanings[word] for word in words]

    def only(self, key: str, *supported: Any) -> None:
        """Refuses any other value of a setting that changes the maths."""
        if key in self and self.values[key] not in supported:
            others = " or ".join(map(json.dumps, supported))
            raise ValueError(
                f"config.json: {self.prefix}{key} = {json.dumps(self.values[key])} is not supported"
                + (f", only {others}" if others else "")
            )

    def _typed(self, key: str, default: Any, kind: type, words: str) -> Any:
        if not isinstance(value := self.get(key, default), kind):
            self.check.refuse(self.prefix + key, f"be {words}", repr(value), TypeError)
        return value


def rope_keys(keys: Keys) -> Keys:
    """The object with the rotary settings. Whatever it lacks is at the top level, if anywhere."""
    return keys.nested("rope_scaling" if keys.values.get("rope_scaling") else "rope_parameters")


def read_rope(
    keys: Keys, head_dim: int, theta: float = 10_000.0, fraction: float | None = None
) -> dict[str, Any]:
    """HybridConfig's rotary fields. A family that gives no default `fraction` rotates all dims."""
    rope = rope_keys(keys)
    holder = rope if "partial_rotary_factor" in rope else keys
    if fraction is None:
        holder.only("partial_rotary_factor", 1)
    return {
        "rope_theta": (rope if "rope_theta" in rope else keys).number("rope_theta", theta),
        "rotary_dim": int(head_dim * holder.number("partial_rotary_factor", fraction or 1)),
        "rope_scaling": _read_scaling(keys, rope),
    }


def _read_scaling(keys: Keys, rope: Keys) -> RopeScaling | None:
    type_key = rope.spelled("rope_type", "type")
    rope.only(type_key, "default", *ROPE_SCALINGS)
    kind = rope.get(type_key, "default")
    for key, value in rope.values.items():
        # Settings for each kind of layer are objects. Unread, they would leave a wrong default.
        if isinstance(value, dict):
            rope.only(key)
    if kind == "default":
        return None
    factor = rope.number("factor")
    if kind == "linear":
        return RopeScaling(kind=kind, factor=factor)
    key = "original_max_position_embeddings"
    holder = keys if key in keys else rope
    length = holder.size(key) if key in holder else keys.size("max_position_embeddings")
    if kind == "llama3":
        slow, fast, amplitude = rope.number("low_freq_factor"), rope.number("high_freq_factor"), 1.0
    else:
        rope.only("truncate", True)
        rope.only("mscale_all_dim", 0)
        slow, fast = rope.number("beta_slow", 1), rope.number("beta_fast", 32)
        amplitude = rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return RopeScaling(
        kind=kind,
        factor=factor,
        original_length=length,
        slow_turns=slow,
        fast_turns=fast,
        amplitude=amplitude,
    )
