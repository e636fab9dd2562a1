"""Compiles cc/ with the clang of the ziglang wheel, for systems that CMake does not build here."""

import atexit
import functools
import importlib.util
import shutil
import sysconfig
import tempfile
from pathlib import Path

import nanobind
from wheels import mlx_metal

from jax_metal_ops.msl.cache import cached
from jax_metal_ops.msl.clang import run_zig, zig_version

HERE = Path(__file__).parent
CC = HERE.parents[1] / "cc"
NANOBIND = Path(nanobind.source_dir())


@functools.cache
def _python_headers():
    """Debian's pyconfig.h only picks the real one by target, and knows no Mac."""
    headers = Path(sysconfig.get_path("include"))
    real = headers.parent / (sysconfig.get_config_var("MULTIARCH") or "none") / headers.name
    if not (real / "pyconfig.h").exists():
        return headers
    copy = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, copy)
    for folder in (headers, real):
        shutil.copytree(folder, copy, dirs_exist_ok=True)
    return copy


def project_flags():
    """What CMakeLists.txt and metal.cmake give the compiler on a Mac."""
    jaxlib = Path(importlib.util.find_spec("jaxlib").origin).parent
    outside = (
        jaxlib / "include",
        nanobind.include_dir(),
        NANOBIND.parent / "ext/robin_map/include",
        _python_headers(),
        mlx_metal() / "mlx/include/metal_cpp",
        HERE / "frameworks",
    )
    return [
        *("-std=c++17", "-fblocks", "-fPIC", "-fvisibility=hidden", "-DJMO_WITH_METAL", f"-I{CC}"),
        *(f"-isystem{folder}" for folder in outside),
    ]


def compile_text(text, *flags):
    """The compiler's output for C++ `text`. It is kept on disk, by what the text expands to."""
    expanded = run_zig("clang", "-x", "c++", *flags, "-E", "-", text=text)
    return run_cached(expanded, "-x", "c++", *flags, source=text)


def run_cached(key, *flags, source):
    def build():
        with tempfile.TemporaryDirectory() as folder:
            run_zig("clang", *flags, "-c", "-o", f"{folder}/output", "-", text=source)
            return Path(folder, "output").read_bytes()

    return cached((zig_version(), key, *flags), build)


def including(*files):
    return "".join(f'#include "{file}"\n' for file in files)
