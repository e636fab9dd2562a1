"""Runs the clang and lld of the ziglang wheel."""

import importlib.metadata
import importlib.util
import signal
import subprocess
from pathlib import Path

from jax_metal_ops._extras import advice
from jax_metal_ops.msl.errors import CompileError

INCLUDE = Path(__file__).parent / "include"
# Some faulty sources keep clang busy without end.
_MAX_SECONDS = 600
# Clang turns these on by itself for x86, but not for arm64.
_FEATURES = (
    *("__opencl_c_generic_address_space", "__opencl_c_program_scope_global_variables"),
    *("__opencl_c_fp64", "cl_khr_fp64", "cl_khr_fp16", "__cl_clang_function_pointers"),
    *("__cl_clang_bitfields", "__cl_clang_variadic_functions"),
)
OPENCL_MODE = (
    *("-Xclang", "-cl-ext=" + ",".join(f"+{feature}" for feature in _FEATURES)),
    *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-nostdinc"),
    *(
        "-isystem",
        str(INCLUDE),
        "-fsigned-char",
        "-fno-color-diagnostics",
        "-fno-caret-diagnostics",
    ),
)


def zig_path() -> Path:
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise RuntimeError(f"it needs {advice('emulator')}")
    return Path(spec.origin).with_name("zig")


def zig_version() -> str:
    return importlib.metadata.version("ziglang")


def run_zig(*arguments: str, text: str = "") -> str:
    """Runs a tool on `text`, and returns what it prints."""
    return _run(arguments, text).stdout


def check_syntax(code: str, *flags: str) -> str:
    """Clang's warnings."""
    return _run(("clang", *flags, "-fsyntax-only", "-"), code).stderr


def _run(arguments: tuple[str, ...], text: str) -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run(
            [zig_path(), *arguments],
            input=text,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_MAX_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise CompileError(f"zig {arguments[0]} did not finish in {_MAX_SECONDS} s") from None
    if done.returncode < 0:
        raise CompileError(f"zig {arguments[0]} was stopped: {signal.strsignal(-done.returncode)}")
    if done.returncode != 0:
        raise CompileError(done.stderr.strip() or f"zig {arguments[0]} failed ({done.returncode})")
    return done
