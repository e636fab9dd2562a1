"""`jax-metal-ops bench`: each op beside its peers, in one run."""

import argparse
import contextlib
import fnmatch
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import jax

from jax_metal_ops.bench import limits, mlx_peers, tables
from jax_metal_ops.bench.measure import Trial, compilers
from jax_metal_ops.bench.report import Report
from jax_metal_ops.bench.workload import Workload
from jax_metal_ops.bench.workloads import SIZES, variants, workloads
from jax_metal_ops.cli.machine import device_of, versions
from jax_metal_ops.cli.usage import (
    UsageError,
    add_implementation_flag,
    positive_int,
    resolve_implementation,
)
from jax_metal_ops.testing.compare import BOUNDS, device_for

_DEFAULT_SIZES = {"cuda": "full", "emulator": "tiny"}
_PEER_PACKAGES = ("torch", "triton", "fla-core", "mlx")
_HOST = "host"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="a workload, a pattern such as '*-odd', or a group: attention, recurrences, rows, "
        "dense, variants, host (default: all)",
    )
    add_implementation_flag(parser)
    parser.add_argument(
        "--size", choices=SIZES, help="default: full on cuda, tiny in the emulator, else small"
    )
    parser.add_argument("--dtype", choices=BOUNDS, default="bfloat16", help="default: bfloat16")
    parser.add_argument(
        "--no-peers", action="store_true", help="time our ops alone, with no roofline"
    )
    parser.add_argument(
        "--slow-peers", action="store_true", help="also time those that autotune for minutes"
    )
    parser.add_argument(
        "--jobs", type=positive_int, metavar="N", help="threads that compile (default: one a core)"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON instead of a table")
    form.add_argument("--markdown", action="store_true", help="print the table as Markdown")
    parser.add_argument(
        "--from", dest="saved", type=Path, metavar="FILE", help="show a saved --json; time nothing"
    )


def _matches(name: str, workload: str, group: str) -> bool:
    return name == group or fnmatch.fnmatchcase(workload, name)


def _choose(names: Sequence[str], known: Sequence[Workload]) -> list[Workload]:
    for name in names:
        if name != _HOST and not any(_matches(name, w.name, w.group) for w in known):
            groups = [*dict.fromkeys(w.group for w in known), _HOST]
            raise UsageError(
                f"there is no workload {name!r}; choose from {', '.join(w.name for w in known)}, "
                f"or the groups {', '.join(groups)}"
            )
    return [w for w in known if not names or any(_matches(n, w.name, w.group) for n in names)]


def _versions() -> dict[str, str]:
    found = versions()
    for package in _PEER_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _measure(arguments: argparse.Namespace, report: Report, table: TextIO) -> None:
    implementation, size, dtype = report.implementation, SIZES[report.size], report.dtype
    known = workloads(size, dtype, slow_peers=arguments.slow_peers) + variants(size, dtype)
    chosen = {workload.name: workload for workload in _choose(arguments.names, known)}
    bases = {workload.base for workload in chosen.values()}
    with_peers = not arguments.no_peers
    if with_peers and sys.platform == "darwin" and not mlx_peers.installed():
        print(f"To compare with MLX, install it: {mlx_peers.INSTALL}", file=sys.stderr)

    trials = [
        Trial(workload, implementation, with_peers=with_peers and workload.name in chosen)
        for workload in known
        if workload.name in chosen or workload.name in bases
    ]
    wanted = limits.roofline_probes(size, dtype) if with_peers and trials else ()
    probes = [Trial(probe, implementation) for probe in wanted]
    # All of it ends before anything is timed, since compiling takes the host and the device.
    if trials and (jobs := arguments.jobs or os.cpu_count() or 1) > 1:
        print("Compiling...", file=sys.stderr, flush=True)
        with compilers(jobs) as pools:
            for trial in (*trials, *probes):
                trial.compile_in(*pools)

    if probes:
        report.roofline = limits.roofline(*(probe.run() for probe in probes))
    if not arguments.names or _HOST in arguments.names:
        report.host_time = limits.host_time(implementation, dtype)
    print(tables.heading(report, with_columns=bool(trials)), file=table, flush=True)
    for trial in trials:
        report.results.append(trial.run())
        print(tables.rows(report, report.results[-1]), file=table, flush=True)


def _read(path: Path) -> Report:
    try:
        return Report.from_json(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{path} is not the output of bench --json: {error}") from None


def run(arguments: argparse.Namespace) -> int:
    is_plain = not (arguments.json or arguments.markdown)
    if arguments.saved:
        if arguments.names:
            raise UsageError("--from shows the whole of a saved run, so it takes no names")
        report = _read(arguments.saved)
        if is_plain:
            print(tables.text(report))
    else:
        implementation = resolve_implementation(arguments.implementation)
        size = arguments.size or _DEFAULT_SIZES.get(implementation, "small")
        report = Report(
            implementation, device_of(implementation), arguments.dtype, size, _versions()
        )
        # The table still shows progress, and peers may print, where neither spoils the output.
        table = sys.stdout if is_plain else sys.stderr
        with jax.default_device(device_for(implementation)), contextlib.redirect_stdout(sys.stderr):
            _measure(arguments, report, table)

    if not is_plain:
        print(report.to_json() if arguments.json else tables.markdown(report))
    return int(any(result.failed for result in report.results))
