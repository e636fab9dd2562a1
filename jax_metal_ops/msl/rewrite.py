"""Rewrites Metal as the C++ that the headers in include/ expect, keeping every line in place."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

from jax_metal_ops.msl.declarations import Declaration, threadgroup_variables
from jax_metal_ops.msl.methods import qualify_methods
from jax_metal_ops.msl.tokens import (
    SPACES,
    Token,
    attribute_spans,
    closing,
    erase,
    outermost,
    spell,
    split,
    step_over,
    texts,
    untokenize,
)
from jax_metal_ops.msl.unit import Kernel, Unit

# Plain names in Metal, but keywords or built-in types in OpenCL.
_OPENCL_WORDS = (
    "local global generic pipe read_only write_only read_write vec_step event_t queue_t sampler_t"
)
_KEYWORDS = {
    **{word: f"JMO_{word.upper()}" for word in ("device", "threadgroup", "thread", "kernel")},
    **{word: f"{word}_" for word in _OPENCL_WORDS.split()},
}
_SPECIFIERS = ("static", "const", "constexpr", "volatile")
_FLOAT_LITERAL = re.compile(
    r"((?:\d+\.\d*|\.\d+)(?:e[+-]?\d+)?|\d+e[+-]?\d+|0x[\da-f.]+p[+-]?\d+)(f|h|bf|)", re.IGNORECASE
)
_LITERAL_FORMS = {"h": "half({}f)", "bf": "bfloat({}f)"}
_SWIZZLE = re.compile(r"[xyzw]{2,4}|[rgba]{2,4}")
_ASSIGNMENT = re.compile(r"(?:[-+*/%&|^]|<<|>>)?=(?!=)")
_METAL_INCLUDE = re.compile(r"^#include <.*", re.MULTILINE)
_TAKE_STRINGS = ("static_assert", "_Pragma", "asm", "volatile", "visibility", "deprecated")
_UNROLL = "clang loop unroll(full)"


def rewrite(unit: Unit, *, unroll_pragma: str = _UNROLL, float_literal: str = "{}f") -> str:
    """Consumes the unit. `unroll_pragma` replaces clang's request to unroll a loop fully."""
    tokens = unit.tokens
    variables = [found for f in unit.functions for found in threadgroup_variables(f)]
    members = _member_names(unit)
    qualify_methods(unit)
    for start, end in attribute_spans(tokens):
        is_kernel = "kernel" in texts(tokens[start:end])
        erase(tokens[start:end])
        tokens[start].text = "kernel " if is_kernel else ""
    for found in unit.declarations:
        if found.is_template:
            _take_functions_plainly(found.tokens[: step_over(found.tokens, 1)])
        for token in found.head:
            if token.text in ("kernel", "kernel "):
                is_plain = found.is_instantiation or {"static", "inline"} & {*found.words}
                token.text = "" if is_plain else "JMO_KERNEL "

    for index, token in enumerate(tokens):
        text = token.text
        if text in _KEYWORDS:
            token.text = _KEYWORDS[text]
        elif len(text) < 2:
            continue
        elif text == "constant":
            token.text = "JMO_CONSTANT" if _beside_const(tokens, index) else "const JMO_CONSTANT"
        elif text[0] in ".0123456789":
            if literal := _FLOAT_LITERAL.fullmatch(text):
                form = _LITERAL_FORMS.get(literal[2].lower(), float_literal)
                token.text = form.format(literal[1])
        elif text[0] == '"':
            token.text = "JMO_STRING " * _is_argument(tokens, index) + text
        elif text.startswith("__metal_"):
            _call_public_function(tokens, index)
        elif tokens[index - 1].text in (".", "->") and text not in members:
            _rewrite_swizzle(tokens, index)

    for statement in variables:
        _declare_threadgroup_variables(statement)
    return _METAL_INCLUDE.sub("", untokenize(tokens)).replace(_UNROLL, unroll_pragma)


def drop_other_kernels(unit: Unit, wanted: Kernel, *, keep_instantiation: bool = False) -> None:
    """They would only cost compile time. A kernel that is also called as a function stays."""
    for kernel in unit.kernels:
        if kernel.declaration.is_instantiation and not (keep_instantiation and kernel is wanted):
            _drop(kernel.declaration)
    words = texts(unit.tokens)
    for kernel in unit.kernels:
        definition = kernel.definition
        if definition is not wanted.definition and words.count(definition.name.text) == 1:
            _drop(definition)


def merge_address_spaces(unit: Unit) -> None:
    """For a compiler with no address spaces: keeps one of the overloads that differ only so."""
    seen = set()
    for found in list(unit.declarations):
        words = texts(found.tokens) if found.kind in ("function", "class") else []
        if not any(space in words for space in SPACES):
            continue
        if "constant" in texts(found.qualifiers) and found.scope[-1:] == (found.name.text,):
            words.remove("constant")
        spelled = " ".join(word for word in words if word == "constant" or word not in SPACES)
        key = found.scope, re.sub(r"\b(?:const(?:ant)? )+", "const ", spelled)
        if key in seen:
            _drop(found)
        seen.add(key)


def _drop(found: Declaration) -> None:
    erase(found.tokens)
    for token in found.tokens:
        # A loop's pragma cannot outlive its loop.
        if "#pragma" in token.space:
            token.space = re.sub(r"#pragma .*", "", token.space)


def _member_names(unit: Unit) -> set[str]:
    """Which `.xy` are not swizzles."""
    members = [found for found in unit.declarations if found.is_member]
    return {word for found in members for word in (*found.words, *_declarators(found))}


def _declarators(found: Declaration) -> Iterable[str]:
    return (found.tokens[i].text for i in outermost(found.tokens)) if not found.body else ()


def _take_functions_plainly(header: Sequence[Token]) -> None:
    """`template <void (*f)(int)>` becomes `template <void (f)(int)>`, which OpenCL can match."""
    for before, token in pairwise(header):
        if (before.text, token.text) == ("(", "*"):
            token.text = ""


def _beside_const(tokens: Sequence[Token], index: int) -> bool:
    for step in (-1, 1):
        neighbour = index + step
        while tokens[neighbour].text in _SPECIFIERS:
            if tokens[neighbour].text == "const":
                return True
            neighbour += step
    return False


def _is_argument(tokens: Sequence[Token], string: int) -> bool:
    """Whether a string is passed to a function, as opposed to being part of the language."""
    if tokens[string - 1].text not in ("(", ","):
        return False
    depth, index = 1, string
    while depth and index:
        index -= 1
        depth += (tokens[index].text == ")") - (tokens[index].text == "(")
    return tokens[index - 1].text not in _TAKE_STRINGS


def _call_public_function(tokens: Sequence[Token], index: int) -> None:
    """`__metal_exp(x, __METAL_FAST_MATH__)`, as in MLX's headers, becomes `metal::exp(x)`."""
    tokens[index].text = "metal::" + tokens[index].text.removeprefix("__metal_")
    if tokens[index + 1].text == "(":
        end = closing(tokens, index + 1)
        if tokens[end - 1].text.startswith("__METAL_"):
            erase(tokens[end - 2 : end])


def _rewrite_swizzle(tokens: Sequence[Token], index: int) -> None:
    text = tokens[index].text
    if _SWIZZLE.fullmatch(text) and tokens[index + 1].text != "(":
        indices = ", ".join(str("xyzwrgba".index(letter) % 4) for letter in text)
        is_assigned = _ASSIGNMENT.match(spell(tokens[index + 1 : index + 5]))
        tokens[index].text = f"template {'lanes' if is_assigned else 'swizzle'}<{indices}>()"


def _declare_threadgroup_variables(statement: Sequence[Token]) -> None:
    """Turns `threadgroup T a[N], b` into references."""
    kept = [token for token in statement if token.text and token.text != "JMO_THREADGROUP"]
    for index in reversed(list(outermost(kept))):
        # Every variable is aligned to 16 bytes anyway.
        if kept[index].text in ("alignas", "__attribute__") and texts(
            kept[index + 1 : index + 2]
        ) == ["("]:
            del kept[index : closing(kept, index + 1) + 1]
    if len(kept) < 2 or any(kept[index].text in ("=", "(") for index in outermost(kept)):
        return
    first, *others = split(kept, ",")
    name_index = next((i for i in outermost(first) if first[i].text == "["), len(first)) - 1
    element = spell(first[:name_index])
    declared = [
        f"typedef {element} jmo_type_{name.text}{spell(extents)}; "
        f"JMO_THREADGROUP_VARIABLE(jmo_type_{name.text}, {name.text})"
        for name, *extents in [first[name_index:], *others]
    ]
    erase(statement)
    statement[0].text = "; ".join(declared)
