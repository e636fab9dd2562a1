"""`jax-metal-ops check`: the strict pass, on users' files or on the shipped shaders."""

import argparse
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from jax_metal_ops.cli.usage import UsageError, op_stem
from jax_metal_ops.msl.clang import zig_path
from jax_metal_ops.msl.errors import CompileError, Finding
from jax_metal_ops.msl.preprocess import read_source
from jax_metal_ops.msl.strict import check
from jax_metal_ops.testing.shipped import DTYPES, STEMS, specialisations


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="a Metal file, or the name of an op such as swiglu (default: every shipped shader)",
    )
    parser.add_argument(
        "-I",
        dest="include_dirs",
        action="append",
        default=[],
        type=Path,
        metavar="FOLDER",
        help="where to look for included files",
    )
    parser.add_argument(
        "-D",
        dest="defines",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="define a macro",
    )
    parser.add_argument("--dtype", choices=DTYPES, help="check ops in this dtype alone")


def run(arguments: argparse.Namespace) -> int:
    try:
        zig_path()
    except RuntimeError as error:
        raise UsageError(f"check cannot run: {error}") from None
    ops = [name for name in arguments.files if op_stem(name) in STEMS and not Path(name).is_file()]
    stems = list(map(op_stem, ops))
    sources = {name: _read(name) for name in arguments.files if name not in ops}
    if not sources and (arguments.include_dirs or arguments.defines):
        raise UsageError("-I and -D need a file to check")
    if sources and not stems and arguments.dtype:
        raise UsageError("--dtype is for ops: give a file its types with -D")
    defines = [
        text.replace("=", " ", 1) if "=" in text else f"{text} 1" for text in arguments.defines
    ]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [
            (
                "",
                pool.submit(
                    check, text, name, include_dirs=arguments.include_dirs, defines=defines
                ),
            )
            for name, text in sources.items()
        ]
        if stems or not sources:
            dtypes = [arguments.dtype] if arguments.dtype else DTYPES
            jobs += (
                (shader.label, pool.submit(shader.findings))
                for shader in specialisations(stems, dtypes)
            )
        count = 0
        for count, line in enumerate(_reports(jobs), 1):  # noqa: B007
            print(line, flush=True)
    print(f"{_counted(count, 'finding')} in {_counted(len(jobs), 'source')}")
    return 1 if count else 0


def _read(name: str) -> str:
    try:
        return read_source(Path(name))
    except OSError as error:
        ops = "" if Path(name).suffix else f"; the ops are {', '.join(STEMS)}"
        raise UsageError(f"cannot read {name}: {error.strerror}{ops}") from None


def _reports(jobs: Sequence[tuple[str, Future[list[Finding]]]]) -> Iterator[str]:
    """Each finding once, with the first specialisation that has it."""
    seen = set()
    for label, job in jobs:
        try:
            findings = job.result()
        except CompileError as error:
            reason = str(error).partition("\n")[0]
            raise UsageError(f"check could not finish: {reason}") from None
        for finding in findings:
            if finding not in seen:
                seen.add(finding)
                yield f"{finding}\n    in {label}" if label else str(finding)


def _counted(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'s' * (count != 1)}"
