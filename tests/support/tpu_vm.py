"""A stand-in for a TPU VM, for new processes and all that they start.

It differs from this machine wherever JAX, torch_xla and megattn branch: the chips are on the PCI bus, libtpu can be
imported, GKE's variables describe the slice, and torch_xla's device is a TPU with coordinates. Only libtpu's library is
no library, so whoever opens the chips through JAX fails. Where torch_xla is absent, CPU tensors stand for TorchTPU's.

Every kernel is lowered for the TPU, and noted in `kernels.jsonl`. What follows depends on `runs`:
- True: the same kernel runs in Pallas's interpreter.
- False: the self-check's graph is built and counts as passed. The process ends once it has built a training step.
"""

import gc
import glob
import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

_BUS = "/sys/bus/pci/devices"
_CHIPS = {"v5e": ("0x0063", "v5litepod"), "v6e": ("0x006f", "v6e")}
_SUPPORT = Path(__file__).parent
HAS_XLA = importlib.util.find_spec("torch_xla") is not None


class Vm:
    def __init__(self, folder, chip="v6e", chips=1, runs=True, **variables):
        self.folder, (pci_id, kind), libtpu = folder, _CHIPS[chip], "0.0.21" if HAS_XLA else "0.0.50"
        files = {
            "site/libtpu/__init__.py": "def get_library_path():\n    return __path__[0] + '/libtpu.so'\n",
            "site/libtpu/libtpu.so": "",
            f"site/libtpu-{libtpu}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: libtpu\nVersion: {libtpu}\n",
            "site/sitecustomize.py": (_SUPPORT / "startup/sitecustomize.py").read_text()
            + "import tpu_vm\ntpu_vm.boot()",
            "kernels.jsonl": "",
        }
        for number in range(min(chips, 4)):
            facts = {"vendor": "0x1ae0", "class": "0xff0000", "device": pci_id}
            files |= {f"pci/0000:00:0{number}.0/{name}": text for name, text in facts.items()}
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        ours = ("PJRT_DEVICE", "JAX_PLATFORMS", "LIBTPU_INIT_ARGS", "MEGATTN_SELF_CHECK", "ALLOW_MULTIPLE_LIBTPU_LOAD")
        self.environment = {name: value for name, value in os.environ.items() if name not in ours} | {
            "PYTHONPATH": os.pathsep.join([str(folder / "site"), str(_SUPPORT), os.environ.get("PYTHONPATH", "")]),
            "TPU_VM": json.dumps({"folder": str(folder), "chip": chip, "chips": chips, "runs": runs}),
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_ACCELERATOR_TYPE": f"{kind}-{chips}",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_WORKER_ID": "0",
            "MEGATTN_CACHE": str(folder / "cache"),
            **variables,
        }

    def python(self, *arguments):
        command = [sys.executable, *map(str, arguments)]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        return subprocess.run(command, env=self.environment, cwd=self.folder, **streams)

    def kernels(self):
        return [
            SimpleNamespace(**json.loads(line)) for line in (self.folder / "kernels.jsonl").read_text().splitlines()
        ]


def boot():
    from megattn.common.imports import after_import

    vm = SimpleNamespace(**json.loads(os.environ["TPU_VM"]))
    find, find_in, bus = glob.glob, Path.glob, f"{vm.folder}/pci"
    glob.glob = lambda pattern, **options: find(bus + pattern[len(_BUS) :] if _is_bus(pattern) else pattern, **options)
    Path.glob = lambda path, *rest, **options: find_in(Path(bus) if _is_bus(path) else path, *rest, **options)
    changes = {"jax._src.tpu_custom_call": _note_kernels}
    if HAS_XLA:
        changes |= {"torch_xla": _start_torch_xla, "megattn.pallas.export": _interpret_hlo}
    else:
        changes |= {"megattn.hardware.devices": _cpu_as_chip}
        changes |= {"megattn.backends.pallas.bridges": _export_as_torch_tpu}
    if not vm.runs:
        changes["megattn.backends.self_check.trial"] = _stop_the_check_at_the_compiler
    if "TPU_VM_BREAKS_CLEARING" in os.environ:
        changes["megattn.pallas.kernel.padding"] = lambda module, _: setattr(module, "_clear", lambda *_: None)
    for name, change in changes.items():
        after_import(name, lambda name=name, change=change: change(sys.modules[name], vm))


def _is_bus(path):
    return isinstance(path, str | Path) and str(path).startswith(_BUS)


def _note_kernels(module, vm):
    serialize = module._lower_mosaic_module_to_asm

    def spy(kernel, **options):
        from jaxlib.mlir.passmanager import PassManager

        with kernel.context, kernel.operation.location:  # In a manual region, JAX adds casts that change nothing.
            PassManager.parse("builtin.module(canonicalize)").run(copy := kernel.operation.clone(ip=False))
            text = copy.get_asm(enable_debug_info=False)
        in_check = threading.current_thread().name == "megattn"
        note = {"digest": hashlib.sha256(text.encode()).hexdigest(), "in_check": in_check}
        with open(Path(vm.folder, "kernels.jsonl"), "a") as file:
            print(json.dumps(note | {"version": options["ir_version"]}), file=file)
        return serialize(kernel, **options)

    module._lower_mosaic_module_to_asm = spy


def _start_torch_xla(torch_xla, vm):
    """Starts the CPU's client under the TPU's name."""
    if os.environ["PJRT_DEVICE"] != "TPU":
        return
    count = 1 if "TPU_VISIBLE_CHIPS" in os.environ else vm.chips
    os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(count))
    torch_xla._XLAC._init_computation_client()
    os.environ["PJRT_DEVICE"] = "TPU"
    side = 1 << count.bit_length() // 2
    chips = [{"name": f"TPU:{n}", "coords": [n % side, n // side, 0], "core_on_chip": 0} for n in range(count)]
    torch_xla.runtime.global_runtime_device_attributes = lambda: chips
    torch_xla.core.xla_model.xla_device_hw = lambda _: "TPU"
    if not vm.runs:
        sync = torch_xla.sync
        torch_xla.sync = lambda: _hand_over(torch_xla) if Path(vm.folder, "kernels.jsonl").read_text() else sync()


def _hand_over(torch_xla):
    import torch

    weights = [x for x in gc.get_objects() if type(x) is torch.nn.Parameter and x.device.type == "xla"]
    step = torch_xla._XLAC._get_xla_tensors_hlo([x if x.grad is None else x.grad for x in weights])
    print(f"The compiler gets {step.count('tpu_custom_call')} kernel calls.", flush=True)
    os._exit(0)


def _interpreted(lower, run):
    from unittest import mock

    from jax.experimental import pallas as pl

    real = pl.pallas_call
    with mock.patch.object(pl, "pallas_call", lambda *x, **options: real(*x, **options | {"interpret": True})):
        return lower(lambda *x: run(*x))  # JAX would otherwise reuse its trace.


def _interpret_hlo(export, vm):
    lower = export.lower_to_hlo

    def twice(run, arguments, platform, split):
        hlo = lower(run, arguments, platform, split)
        return _interpreted(lambda run: lower(run, arguments, "cpu", split), run) if vm.runs else hlo

    export.lower_to_hlo = twice


def _cpu_as_chip(devices, vm):
    devices.tpu_chip = lambda device_type: vm.chip if device_type == "cpu" else None
    devices.is_accelerator = lambda device_type: device_type == "cpu"
    devices.devices_present = lambda *_: {"cpu": f"TPU {vm.chip}"}


def _export_as_torch_tpu(bridges, vm):
    def bridge(job, signature):
        import jax
        import torch

        from megattn.pallas import export, jax_compat

        structs, checks = bridges._structs(signature), [jax.export.DisabledSafetyCheck.custom_call("ALL")]
        with jax_compat.leaving_the_tpu_alone, export.lowering(structs):
            program = jax.export.export(jax.jit(bridges.program_of(job)), platforms=["tpu"], disabled_checks=checks)
            results = program(*structs).out_avals
        if vm.runs:
            return _interpreted(lambda _: bridges._on_cpu(job, signature), None)
        return lambda _: [torch.empty(x.shape, dtype=getattr(torch, x.dtype.name)) for x in results]

    bridges.BY_DEVICE["cpu"] = bridge


def _stop_the_check_at_the_compiler(trial, vm):
    def run(part, device):
        import torch

        from megattn.hardware import xla_compat

        # Real inputs would be copied to each of up to 64 virtual devices.
        names, dims = part.operands.flatten()
        tensors = [torch.empty(x.shape, dtype=getattr(torch, x.dtype), device=device) for x in dims]
        call = trial.Call(part.settings, trial.Operands.unflatten(names, tensors))
        q, _, v, *_ = (x.requires_grad_() for x in trial._trained(call).values())
        found = trial.passes(part, call, q.new_empty(*q.shape[:3], v.shape[3]), None)
        assert not HAS_XLA or b"tpu_custom_call" in xla_compat.export_graph(list(found.values()))
        return trial.Outcome({}, compared=1)

    trial.run = run
