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

from jax_metal_ops import files
from jax_metal_ops.bench import costs, generation, limits, mlx_peers, programs, tables, tune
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
from jax_metal_ops.runtime import tuning
from jax_metal_ops.runtime.choice import target_for
from jax_metal_ops.testing.compare import BOUNDS, device_for

_DEFAULT_SIZES = {"cuda": "full", "emulator": "tiny"}
_PEER_PACKAGES = ("torch", "triton", "fla-core", "mlx")
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_HOST, _STEPS = "host", "steps"
_ON_MAC = sys.platform == "darwin"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="a workload, a pattern such as '*-odd', or a group: attention, recurrences, rows, "
        "dense, maps, variants, host, steps, generation (default: all but the last two)",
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
        "--plot", type=files.user_path, metavar="FILE", help="also draw a .png, .svg or .pdf"
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--from",
        dest="saved",
        type=files.user_path,
        metavar="FILE",
        help="show a saved --json; time nothing",
    )
    instead.add_argument(
        "--tune", action="store_true", help="find this device's best tiles, and keep them"
    )
    instead.add_argument(
        "--costs",
        action="store_true",
        help="count the work, and estimate its time on Apple's chips; run nothing",
    )
    instead.add_argument("--forget-tuning", action="store_true", help="go back to default tiles")


def _matches(name: str, workload: str, group: str) -> bool:
    return name == group or fnmatch.fnmatchcase(workload, name)


def _choose(
    names: Sequence[str], known: Sequence[Workload], kind: str, *other_groups: str
) -> list[Workload]:
    for name in names:
        if not fnmatch.filter(other_groups, name) and not any(
            _matches(name, w.name, w.group) for w in known
        ):
            groups = [*dict.fromkeys(w.group for w in known), *other_groups]
            raise UsageError(
                f"there is no {kind} {name!r}; choose from {', '.join(w.name for w in known)}, "
                f"or the groups {', '.join(groups)}"
            )
    return [w for w in known if not names or any(_matches(n, w.name, w.group) for n in names)]


def _versions() -> dict[str, str]:
    found = versions()
    for package in _PEER_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _jobs(arguments: argparse.Namespace) -> int:
    return arguments.jobs or os.cpu_count() or 1


def _measure(
    arguments: argparse.Namespace, implementation: str, size_name: str, table: TextIO
) -> Report:
    size, dtype = SIZES[size_name], arguments.dtype
    report = Report(implementation, device_of(implementation), dtype, size_name, _versions())
    if implementation != "xla":
        report.tuned = dict(target_for(implementation).tuned)
    known = workloads(size, dtype, slow_peers=arguments.slow_peers)
    known += programs.maps(size, dtype) + variants(size, dtype)
    models = programs.models(size)
    language_models = generation.language_models(size_name)
    others = _HOST, _STEPS, *models, "generation", *language_models
    chosen = {w.name: w for w in _choose(arguments.names, known, "workload", *others)}
    bases = {workload.base for workload in chosen.values()}
    with_peers = not arguments.no_peers
    if with_peers and _ON_MAC and not mlx_peers.installed():
        print(f"To compare with MLX, install it: {mlx_peers.INSTALL}", file=sys.stderr)

    trials = [
        Trial(workload, implementation, with_peers=with_peers and workload.name in chosen)
        for workload in known
        if workload.name in chosen or workload.name in bases
    ]
    wanted = limits.roofline_probes(size, dtype) if with_peers and trials else ()
    probes = [Trial(probe, implementation) for probe in wanted]
    # All of it ends before anything is timed, since compiling takes the host and the device.
    if trials and (jobs := _jobs(arguments)) > 1:
        print("Compiling...", file=sys.stderr, flush=True)
        with compilers(jobs) as pools:
            for trial in (*trials, *probes):
                trial.compile_in(*pools)

    if probes:
        report.roofline = limits.roofline(*(probe.run() for probe in probes))
    if not arguments.names or any(_matches(name, _HOST, _HOST) for name in arguments.names):
        report.host_time = limits.host_time(implementation, dtype)
    print(tables.heading(report, with_columns=bool(trials)), file=table, flush=True)
    for trial in trials:
        report.results.append(trial.run())
        print(tables.rows(report, report.results[-1]), file=table, flush=True)
    steps = programs.Steps(implementation, dtype, with_peers=with_peers)
    for name, model in models.items():
        if any(_matches(wanted, name, _STEPS) for wanted in arguments.names):
            report.steps.append(steps.run(name, model))
            print(tables.step_row(report, report.steps[-1]), file=table, flush=True)
    for name, of in language_models.items():
        if any(_matches(wanted, name, of.group) for wanted in arguments.names):
            report.generations.append(generation.run(name, of, implementation, dtype))
            print(tables.generation_row(report, report.generations[-1]), file=table, flush=True)
    return report


def _print_costs(names: Sequence[str], size_name: str, dtype: str) -> None:
    size = SIZES[size_name]
    known = workloads(size, dtype) + programs.maps(size, dtype) + variants(size, dtype)
    models, language_models = programs.models(size), generation.language_models(size_name)
    chosen = _choose(names, known, "workload", _STEPS, *models, "generation", *language_models)
    print(costs.HEADING)
    for workload in chosen:
        print(costs.of_workload(workload), flush=True)
    for name, model in models.items():
        if any(_matches(wanted, name, _STEPS) for wanted in names):
            print(costs.of_step(name, model, dtype), flush=True)
    for name, of in language_models.items():
        if any(_matches(wanted, name, of.group) for wanted in names):
            print(costs.of_token(name, of, dtype), flush=True)


def _read(path: Path) -> Report:
    try:
        return Report.from_json(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{path} is not the output of bench --json: {error}") from None


def _tune(arguments: argparse.Namespace, implementation: str, size: str) -> int:
    if implementation == "xla":
        raise UsageError("--tune needs an implementation with kernels, and this is 'xla'")
    target = target_for(implementation)
    searches = list(tune.searches(target.device, SIZES[size], arguments.dtype))
    tunable = list({search.workload.name: search.workload for search in searches}.values())
    chosen = [workload.name for workload in _choose(arguments.names, tunable, "tunable workload")]
    path = tuning.path_for(implementation)

    def save(changes: dict[str, str | None]) -> None:
        # Another process may have tuned other tables since.
        tuning.saved.cache_clear()
        winners = dict(tuning.saved(implementation)) | changes
        try:
            tuning.save(implementation, {name: x for name, x in winners.items() if x})
        except OSError as error:
            advice = "set JAX_METAL_OPS_CACHE to a writable folder"
            raise UsageError(f"cannot write {path} ({error.strerror}); {advice}") from None

    # Now, and not after minutes of work.
    save({})
    print(f"Tuning {implementation} on {device_of(implementation)}, {arguments.dtype}, size {size}")
    any_wrong = False
    for search in (search for search in searches if search.workload.name in chosen):
        outcome = tune.run(search, target, _jobs(arguments))
        if outcome is None:
            continue
        print(tune.describe(search, outcome), flush=True)
        any_wrong |= any(timing.wrong for timing in outcome.timings.values())
        save({search.tunable.name: outcome.winner})
    print(f"Saved in {path}." + ("" if tuning.is_on() else f" {tuning.VARIABLE}=0 ignores it."))
    return int(any_wrong)


def _forget_tuning() -> None:
    try:
        print("\n".join(f"Removed {path}" for path in tuning.forget()) or "Nothing is tuned.")
    except OSError as error:
        raise UsageError(f"cannot remove {error.filename}: {error.strerror}") from None


def _check_flags(arguments: argparse.Namespace) -> None:
    shown = arguments.json or arguments.markdown or arguments.plot
    if shown and (arguments.tune or arguments.forget_tuning):
        raise UsageError("tuning has no --json, --markdown or --plot; run bench again for those")
    if shown and arguments.costs:
        raise UsageError("--costs has no --json, --markdown or --plot")
    if arguments.names and (arguments.saved or arguments.forget_tuning):
        raise UsageError(f"{'--from' if arguments.saved else '--forget-tuning'} takes no names")
    if plot := arguments.plot:
        if plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise UsageError(f"--plot: {plot} must end in one of {', '.join(_PLOT_SUFFIXES)}")
        if os.path.isdir(plot) or not os.access(plot.parent, os.W_OK):
            raise UsageError(f"--plot: cannot write {plot}")


def _plot(report: Report, path: Path) -> None:
    # Imported late, since Matplotlib takes a second.
    from jax_metal_ops.bench.plot import draw

    if not report.results:
        raise UsageError("--plot: no workload was timed, so there is nothing to draw")
    try:
        draw(report, path)
    except OSError as error:
        raise UsageError(f"--plot: cannot write {path}: {error.strerror}") from None


def run(arguments: argparse.Namespace) -> int:
    _check_flags(arguments)
    if arguments.forget_tuning:
        _forget_tuning()
        return 0
    if arguments.costs:
        _print_costs(arguments.names, arguments.size or "small", arguments.dtype)
        return 0
    is_plain = not (arguments.json or arguments.markdown)
    if arguments.saved:
        report = _read(arguments.saved)
        if is_plain:
            print(tables.text(report))
    else:
        implementation = resolve_implementation(arguments.implementation)
        size = arguments.size or _DEFAULT_SIZES.get(implementation, "small")
        with jax.default_device(device_for(implementation)):
            if arguments.tune:
                return _tune(arguments, implementation, size)
            # The table still shows progress, and peers may print, where neither spoils the output.
            table = sys.stdout if is_plain else sys.stderr
            with contextlib.redirect_stdout(sys.stderr):
                report = _measure(arguments, implementation, size, table)

    if not is_plain:
        print(report.to_json() if arguments.json else tables.markdown(report))
    if arguments.plot:
        _plot(report, arguments.plot)
    failures = [x.failure for x in report.steps] + [x.failure for x in report.generations]
    return int(any(result.failed for result in report.results) or any(failures))
