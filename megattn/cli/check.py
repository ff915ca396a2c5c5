"""`megattn check CONFIG --topology v6e-64 [key=value ...]` says if a step fits a TPU slice, and estimates its time."""

from __future__ import annotations

import argparse
import json
import math
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from megattn.bench.tuning import kernel_seconds
from megattn.cli.common import add_config_arguments, make_room
from megattn.common.errors import InputError, writing
from megattn.common.imports import installed, require_installed
from megattn.config.schema import RunConfig
from megattn.estimator.step import compiler, report, search
from megattn.estimator.step.compiler import OutOfMemory, UnknownTopology, topology_devices
from megattn.estimator.step.estimate import KernelPrices, Pricer, estimate_step, why_no_time
from megattn.estimator.step.kernel_time import KINDS, Documents, documents_of, fitted_prices, has_data, sample_rows
from megattn.hardware.chips import Slice, find_slice
from megattn.hardware.compiler_flags import flags_for, use_flags
from megattn.hardware.environment import only_compile
from megattn.layers.config import AttentionConfig
from megattn.training.run_config import load_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--topology", required=True, help="one slice, by its name or shape, such as v6e-64 or v6e:8x8")
    parser.add_argument("--quick", action="store_true", help="a rougher estimate in seconds, without the TPU compiler")
    parser.add_argument("--search", action="store_true", help="look for a faster mesh, rows a chip and recomputation")
    parser.add_argument("--documents", choices=KINDS, help="what the rows hold; by default the config's data, or one")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures")
    parser.add_argument("--hlo", type=Path, metavar="FILE", help="write the text of the program that is reported")


def run(arguments: argparse.Namespace) -> int:
    config, target = load_config(arguments.config, arguments.overrides), find_slice(arguments.topology)
    if config.device not in ("auto", "xla"):
        raise InputError(f"device is {config.device}, but a TPU is device xla: set device=xla")
    if arguments.search and (cause := why_no_time(target)):
        raise InputError(f"--search compares times, but {cause}: leave it out")
    for path in filter(None, (arguments.json, arguments.hlo)):
        make_room(path)
    flags, progress = flags_for(target.chip, config.train.compiler_flags), _Progress()
    _prepare(target, flags, arguments.quick)
    # This module loads torch_xla, so it can be imported only after `_prepare`.
    from megattn.estimator.step.trace import model_of

    model = model_of(config)
    parameters = sum(x.numel() for x in model.parameters())
    report.check_state_fits(model, config, target)
    config = config.on_devices(target.chips * config.mesh.slices, f"chips of {config.mesh.slices} x {target.name}")
    documents = _documents(config, arguments.documents, progress)
    if arguments.search:
        config = _search(config, target, documents, flags, progress)
    print(report.heading(config, target, parameters, flags), flush=True)

    pricer = _pricer(target.chip, documents, arguments.quick)
    try:
        estimate = estimate_step(
            config, target, documents, flags, quick=arguments.quick, pricer=pricer, announce=progress
        )
    except OutOfMemory as error:
        raise report.refusal(str(error), config, target) from None
    print(
        report.times(estimate),
        report.body(config, target, estimate.compiled, estimate.token_order),
        sep="\n",
        flush=True,
    )
    _write("--json", arguments.json, json.dumps(estimate.figures(), indent=2) + "\n")
    _write("--hlo", arguments.hlo, estimate.compiled.hlo)
    if (needed := estimate.compiled.peak_bytes) > target.hbm:
        raise report.refusal(f"it needs {report.gib(needed)}", config, target)
    if not arguments.quick:
        print(f"\nThe step fits {target.name}.")
    elif needed <= search.ROOM * target.hbm:
        print(f"\nThe step should fit {target.name}.")
    else:
        print(f"\nThe step may not fit {target.name}: only the TPU compiler can tell, so leave out --quick.")
    return 0


class _Progress:
    def __init__(self) -> None:
        self._start = time.monotonic()

    def __call__(self, news: str) -> None:
        print(f"[{time.monotonic() - self._start:4.0f} s] {news}", file=sys.stderr, flush=True)


def _prepare(target: Slice, flags: Mapping[str, str], quick: bool) -> None:
    """Loads torch_xla with one virtual device for each chip of the slice, and the TPU compiler if it is needed."""
    from megattn.hardware.devices import prepare_xla  # this loads torch

    only_compile()
    use_flags(flags)
    compiler.use_compiler_flags(target.chip)
    prepare_xla(target.chips, "check", virtual=True)  # the step is only recorded, so it needs no chip
    require_installed(("jax",), "check", "xla")
    if quick:
        return
    if not installed("libtpu"):
        raise InputError("the TPU compiler is missing: pip install 'megattn[xla]' for libtpu, or add --quick")
    try:
        topology_devices(target.name)
    except UnknownTopology as error:
        raise InputError(f"--topology {target.name} is no slice that the TPU compiler knows: {error}") from None


def _documents(config: RunConfig, kind: str | None, progress: _Progress) -> Documents:
    if kind is not None or not has_data(config):
        return documents_of(config, kind or "one")
    progress("Reading the lengths of the documents, which --documents one skips")
    try:
        return documents_of(config, "data")
    except InputError as error:  # The data may lie where only the pod can reach it.
        print(f"The data could not be read, so each row counts as one document: {error}")
        return documents_of(config, "one")


def _pricer(chip: str, documents: Documents, quick: bool) -> Pricer:
    """A layer is priced once for each way to split its heads and its tokens."""
    known: dict[str, KernelPrices] = {}

    def price(config: RunConfig, layer: AttentionConfig) -> KernelPrices:
        if (key := repr((layer, config.mesh.tensor, config.mesh.context, config.mesh.context_strategy))) not in known:
            rows = sample_rows(config, layer, documents)
            seconds, method = kernel_seconds(chip, config, layer, rows, quick)
            known[key] = KernelPrices(fitted_prices(layer, rows, seconds), method)
        return known[key]

    return price


def _search(
    start: RunConfig, target: Slice, documents: Documents, flags: Mapping[str, str], progress: _Progress
) -> RunConfig:
    pricer = _pricer(target.chip, documents, quick=True)

    def judge(config: RunConfig) -> search.Verdict:
        name = " ".join(search.overrides(config, start)) or "as given"
        try:
            found = estimate_step(config, target, documents, flags, quick=True, pricer=pricer)
            if found.no_time is not None:
                raise InputError(f"--search compares times, but {found.no_time}: leave it out")
        except InputError as error:
            if config is start:
                raise
            progress(f"{name}: {error}")
            return search.Verdict(math.inf, math.inf)
        figures = found.figures()
        progress(f"{figures['tokens_per_second_per_chip']:7,.0f} tokens/s/chip {figures['hbm_gib']:6.1f} GiB  {name}")
        return search.Verdict(figures["step_ms"] / 1e3, found.compiled.peak_bytes / target.hbm)

    best, verdict = search.search(start, judge)
    found = "The fastest settings found" if verdict.fits else "Nothing found leaves room in HBM. The smallest settings"
    print(f"{found}: {' '.join(search.overrides(best, start)) or 'those of the config'}\n")
    return best


def _write(option: str, path: Path | None, text: str) -> None:
    if path is not None:
        with writing(path, option):
            path.write_text(text)
