"""A preprocessed source: its tokens, its declarations and its kernels."""

import difflib
import functools
from dataclasses import dataclass

from jax_metal_ops.msl.declarations import Declaration, declarations
from jax_metal_ops.msl.errors import CompileError, Place, SourceError
from jax_metal_ops.msl.signature import Parameter, read_parameters
from jax_metal_ops.msl.tokens import Token, places, require_balanced, spell, step_over, tokenize


@dataclass(frozen=True)
class Kernel:
    # What the host calls it.
    name: str
    # What C++ calls it, with any template arguments.
    callee: str
    definition: Declaration
    # The definition itself, or the instantiation of a template.
    declaration: Declaration


class Unit:
    def __init__(self, preprocessed: str) -> None:
        self.tokens = tokenize(preprocessed)
        require_balanced(self.tokens)
        try:
            self.declarations = declarations(self.tokens)
        except RecursionError:
            raise SourceError(self.place(self.tokens[0]), "scopes are nested too deeply") from None
        self.functions = [found for found in self.declarations if found.kind == "function"]
        self.kernels = [
            kernel
            for found in self.declarations
            if (found.is_kernel or "host_name" in found.attributes) and not found.is_template
            if (kernel := self._kernel(found))
        ]

    def place(self, token: Token) -> Place:
        return self._places[id(token)]

    @functools.cached_property
    def _places(self) -> dict[int, Place]:
        return dict(zip(map(id, self.tokens), places(self.tokens), strict=True))

    def kernel(self, name: str) -> Kernel:
        for kernel in self.kernels:
            if kernel.name == name:
                return kernel
        if any(f.name.text == name and f.is_template for f in self.functions):
            raise CompileError(
                f"'{name}' is a template: add `template [[host_name(\"{name}_float\")]] [[kernel]] "
                f"decltype({name}<float>) {name}<float>;` and run it by that name"
            )
        closest = difflib.get_close_matches(name, [kernel.name for kernel in self.kernels], 5, 0)
        hint = f"the closest are {', '.join(closest)}" if closest else "it has none"
        raise CompileError(f"the source has no kernel named '{name}': {hint}")

    def parameters(self, kernel: Kernel) -> tuple[Parameter, ...]:
        return read_parameters(self.tokens, kernel.definition.parameters)

    def _kernel(self, found: Declaration) -> Kernel | None:
        callee = "::".join([*found.scope, found.name.text])
        definition: Declaration | None = found if found.body else None
        if found.is_instantiation:
            templates = (f for f in self.functions if f.is_template and f.body)
            definition = next((f for f in templates if f.name.text == found.name.text), None)
            after = next(i for i, token in enumerate(found.head) if token is found.name) + 1
            if definition and after < len(found.head):
                arguments = spell(found.head[after : step_over(found.head, after)])
                callee = "::".join([*definition.scope, found.name.text]) + arguments
        host_name = "".join(token.text[1:-1] for token in found.attributes.get("host_name", ()))
        return Kernel(host_name or callee, callee, definition, found) if definition else None
