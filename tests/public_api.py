"""Lists what programs may rely on, a fact a line, so that only additions leave every line true.

`python tests/public_api.py` adds today's new facts to public_api.txt. It removes none.
"""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import jax_metal_ops as jmo
from jax_metal_ops.cli import COMMANDS
from jax_metal_ops.fusion.explain import Report

PINS = Path(__file__).with_suffix(".txt")
ROOT = PINS.parents[1]


def pinned():
    return set(PINS.read_text().splitlines())


def current():
    facts = {*_of_class("explain's Report", Report, constructed=False), *_variables()}
    facts.update(
        f"jmo has {name}" for name in ("__version__", "nn", "models") if hasattr(jmo, name)
    )
    for prefix, module in (("", jmo), ("nn.", jmo.nn), ("models.", jmo.models)):
        for name in module.__all__:
            value = getattr(module, name)
            describe = _of_class if inspect.isclass(value) else _of_function
            facts.update(describe(prefix + name, value))
    for command in COMMANDS:
        facts.update(_of_command(command))
    return facts


def _of_function(name, function):
    """The required parameters share a line, so that a new one changes it."""
    required = []
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters):
        is_keyword = parameter.kind is parameter.KEYWORD_ONLY
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name} takes {parameter.replace(annotation=parameter.empty)}"
        elif parameter.default is parameter.empty:
            required.append(parameter.name + "=" * is_keyword)
        else:
            default = getattr(parameter.default, "__name__", None) or repr(parameter.default)
            yield f"{name} takes {parameter.name}={default}" + f" at {place}" * (not is_keyword)
    yield f"{name} needs ({', '.join(required)})"


def _of_class(name, kind, constructed=True):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("jax_metal_ops")]
    yield f"{name} is a class"
    if constructed and any("__init__" in vars(base) for base in ours):
        yield from _of_function(name, kind.__init__)
    if dataclasses.is_dataclass(kind):
        yield from (f"{name} has {field.name}" for field in dataclasses.fields(kind))
    for member in {key for base in ours for key in vars(base) if not key.startswith("_")}:
        if inspect.isfunction(value := getattr(kind, member)):
            yield from _of_function(f"{name}.{member}", value)
        else:
            yield f"{name} has {member}"
    if any("__call__" in vars(base) for base in ours):
        yield from _of_function(f"{name}.__call__", kind.__call__)


def _of_command(command):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"jax_metal_ops.cli.{command}").add_arguments(parser)
    name, required = f"jax-metal-ops {command}", []
    for action in parser._actions:
        for flag in action.option_strings or [f"<{action.dest}>"]:
            count = "" if action.nargs is None else f" with {action.nargs} values"
            yield f"{name} takes {flag}{count}, by default {action.default!r}"
            yield from (f"{name} takes {flag} {choice}" for choice in action.choices or ())
            required += [flag] * (action.required and action.nargs != "*")
    yield f"{name} needs ({', '.join(required)})"


def _variables():
    for pattern in ("jax_metal_ops/**/*.py", "cc/**/*.cc"):
        for path in ROOT.glob(pattern):
            for variable in re.findall(r'"(JAX_METAL_OPS_\w+)"', path.read_text()):
                yield f"the environment may set {variable}"


if __name__ == "__main__":
    PINS.write_text("".join(f"{fact}\n" for fact in sorted(pinned() | current())))
