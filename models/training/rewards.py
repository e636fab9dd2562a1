"""Calls a user's reward function as TRL does, and checks what it returns."""

import contextlib
import copy
import inspect
import os
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jax_metal_ops.models.data.preferences import Prompt
from jax_metal_ops.models.data.text import listed
from jax_metal_ops.models.data.tokenizer import Tokenizer

_OURS = ("prompts", "completions", "completion_ids")
# A step sums them in float32.
_LARGEST = 1e30


class Reward:
    """`function(prompts, completions, **other_columns)`. It gets the columns that it can take."""

    def __init__(
        self, function: Callable[..., Any], tokenizer: Tokenizer, prompts: Sequence[Prompt]
    ) -> None:
        self._function, self._tokenizer = function, tokenizer
        self._name = f"the reward function {getattr(function, '__name__', '')}".strip()
        columns = dict.fromkeys(key for prompt in prompts for key in prompt.columns)
        if taken := [key for key in _OURS if key in columns]:
            raise ValueError(f"the data has a column {taken[0]!r}, which {self._name} needs itself")
        signature = inspect.signature(function)
        named = signature.parameters
        takes_any = any(x.kind is x.VAR_KEYWORD for x in named.values())
        self._keywords = [key for key in (*_OURS, *columns) if takes_any or key in named]
        # Under other names, the first two are given by position.
        in_order = (x for x in named.values() if x.kind not in (x.KEYWORD_ONLY, x.VAR_KEYWORD))
        by_name = {x.name for x in in_order} <= {*_OURS, *columns} or "completions" in named
        self._positional = () if by_name else _OURS[:2]
        self._keywords = [key for key in self._keywords if key not in self._positional]
        try:
            signature.bind(*self._positional, **dict.fromkeys(self._keywords))
        except TypeError:
            raise ValueError(
                f"{self._name} takes {signature}, but it can be given prompts, completions and "
                + (f"the data's other columns: {listed(columns)}" if columns else "nothing else")
            ) from None

    def __call__(self, prompts: Sequence[Prompt], answers: Sequence[list[int]]) -> np.ndarray:
        """A number for each answer, which is token ids. It is NaN where the function gave None."""
        values: dict[str, Any] = {
            "prompts": [prompt.given for prompt in prompts],
            "completions": list(map(self._completion, prompts, answers)),
            "completion_ids": list(answers),
        }
        values |= {
            key: [prompt.columns.get(key) for prompt in prompts]
            for key in self._keywords
            if key not in _OURS
        }
        # So that a function which edits its arguments changes no later step.
        values = copy.deepcopy(values)
        try:
            # The run's folder may be relative to the working one.
            with contextlib.chdir(os.getcwd()):
                keywords = {key: values[key] for key in self._keywords}
                result = self._function(*map(values.get, self._positional), **keywords)
        except (Exception, SystemExit) as error:
            raise ValueError(f"{self._name} raised {described_failure(error)}") from error
        return self._checked(result, prompts)

    def _completion(self, prompt: Prompt, ids: list[int]) -> Any:
        ids = ids[:-1] if ids[-1] in self._tokenizer.stop_tokens else ids
        text = self._tokenizer.decode(ids, skip_special_tokens=True)
        is_chat = isinstance(prompt.given, list | tuple)
        return [{"role": "assistant", "content": text}] if is_chat else text

    def _checked(self, result: Any, prompts: Sequence[Prompt]) -> np.ndarray:
        rewards = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(rewards, list | tuple) or len(rewards) != len(prompts):
            got = len(rewards) if isinstance(rewards, list | tuple) else type(result).__name__
            raise ValueError(
                f"{self._name} must return a list with a number for each of the {len(prompts)} "
                f"completions, got {got}"
            )
        rewards = [x.tolist() if hasattr(x, "tolist") else x for x in rewards]
        for reward, prompt in zip(rewards, prompts, strict=True):
            if reward is None:
                continue
            if not isinstance(reward, int | float) or not -_LARGEST < reward < _LARGEST:
                raise ValueError(
                    f"{self._name} must return finite numbers or None, got {reward!r:.60} for a "
                    f"completion of {prompt.example.place}"
                )
        if all(reward is None for reward in rewards):
            warnings.warn(f"{self._name} gave None for every completion of a step", stacklevel=1)
        return np.array(rewards, np.float64)


def described_failure(error: BaseException) -> str:
    """Its kind, its place in the user's code, and its text, in one line."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames if x.filename != __file__ and not x.filename.startswith("<frozen")]
    place = f" at {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{place}: {' '.join(str(error).split())}"
