"""Runs Mosaic's layout passes, which jaxlib contains, on the kernels of a JAX function. This needs no libtpu.

They are the first half of the TPU compiler. They assign every value to vector registers, and refuse an operation that
the chip lacks. They neither schedule the result nor check that it fits VMEM.
"""

from unittest import mock

import jax
from jax._src import tpu_custom_call
from jaxlib.mlir.passmanager import PassManager

from megattn.hardware.chips import CHIPS
from megattn.pallas import export

_GENERATIONS = {"v4": 4, "v5e": 5, "v5p": 5, "v6e": 6}


def laid_out(chip, function, *arguments):
    """Returns the text of each kernel, in which every vector is one register."""
    texts, serialize = [], tpu_custom_call._lower_mosaic_module_to_asm

    def spy(module, **options):
        with module.context, module.operation.location:
            copy = module.operation.clone()
            PassManager.parse(_pipeline(chip)).run(copy)
            texts.append(str(copy))
        return serialize(module, **options)

    with mock.patch.object(tpu_custom_call, "_lower_mosaic_module_to_asm", spy):
        export.lower(lambda *x: function(*x), [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments], "tpu")
    return texts


def _pipeline(chip):
    generation, side = f"hardware-generation={_GENERATIONS[chip]}", CHIPS[chip].mxu
    target = f"{generation} sublane-count=8 lane-count=128"
    passes = [
        f"tpu-infer-memref-layout{{{target}}}",
        "canonicalize",
        "cse",
        f"tpu-canonicalize-mosaic{{{generation}}}",
        f"tpu-infer-vector-layout{{{target}}}",
        f"tpu-relayout-insertion{{{target}}}",
        f"tpu-apply-vector-layout{{{target} mxu-contracting-size={side} mxu-noncontracting-size={side} "
        "max-sublanes-in-scratch=72}",
        "canonicalize",
        "cse",
    ]
    return f"builtin.module(func.func({','.join(passes)}))"
