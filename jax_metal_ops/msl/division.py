"""Keeps integer division in LLVM IR from trapping. In Metal its result is merely unspecified."""

import re

# A divisor that is a literal needs no guard.
_DIVISION = re.compile(
    r"^  (?P<result>%[-\w.$]+) = (?P<operation>(?P<sign>[su])(?:div|rem))(?: exact)? "
    r"(?P<type>(?P<lanes><\d+ x )?i(?P<bits>\d+)>?) "
    r"(?P<a><.*?>|[^,\n]+), (?P<b>%[-\w.$]+|<.*?>)(?P<metadata>.*)$",
    re.MULTILINE,
)


def guard_divisions(module: str) -> str:
    """Divides by 1 in place of 0, and in place of the -1 that would overflow."""
    return _DIVISION.sub(_guarded, module)


def _guarded(found: re.Match[str]) -> str:
    kind, a, b, bits = found["type"], found["a"], found["b"], int(found["bits"])
    flags = f"{found['lanes']}i1>" if found["lanes"] else "i1"
    name = f"%jmo.{found['result'][1:]}"

    def constant(value: int) -> str:
        return f"splat (i{bits} {value})" if found["lanes"] else str(value)

    lines = [f"{name}.zero = icmp eq {kind} {b}, {constant(0)}"]
    traps = f"{name}.zero"
    if found["sign"] == "s":
        traps = f"{name}.traps"
        lines += [
            f"{name}.least = icmp eq {kind} {a}, {constant(-(2 ** (bits - 1)))}",
            f"{name}.negates = icmp eq {kind} {b}, {constant(-1)}",
            f"{name}.overflows = and {flags} {name}.least, {name}.negates",
            f"{traps} = or {flags} {name}.zero, {name}.overflows",
        ]
    lines += [
        f"{name}.safe = select {flags} {traps}, {kind} {constant(1)}, {kind} {b}",
        f"{found['result']} = {found['operation']} {kind} {a}, {name}.safe{found['metadata']}",
    ]
    return "\n".join(f"  {line}" for line in lines)
