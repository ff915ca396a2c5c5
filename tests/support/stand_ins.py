"""Lets code that is meant for absent hardware run on the CPU, with as little as possible replaced."""

import contextlib
import functools
from unittest import mock

import torch

from megattn.backends.flex import limits
from megattn.backends.pallas import bridges
from megattn.hardware import devices


@contextlib.contextmanager
def flex_as_on_cuda():
    """FlexAttention's unfused form computes row maxima and gradients anywhere, but torch refuses them on a CPU."""
    from torch.nn.attention import flex_attention as flex

    obstacle = limits.unsupported
    with (
        mock.patch.object(flex, "_validate_device", _accept),
        mock.patch.object(flex, "_apply_kernel_options", _kernel_options),
        mock.patch.object(limits, "_missing_on_cuda", lambda: None),
        mock.patch.object(limits, "unsupported", lambda call, _: obstacle(call, "cuda")),
    ):
        yield


def _accept(*tensors):
    pass


def _kernel_options(*arguments):
    return {"BACKEND": "AUTO", "OUTPUT_LOGSUMEXP": True, "OUTPUT_MAX": True}


@contextlib.contextmanager
def laid_out_for(chip):
    """Gives CPU tensors the kernels of this chip, tuned paths included, and runs those in Pallas's interpreter."""
    from jax.experimental import pallas as pl

    real = pl.pallas_call
    with (
        mock.patch.object(devices, "tpu_chip", lambda _: chip),
        mock.patch.object(pl, "pallas_call", lambda *x, **options: real(*x, **options | {"interpret": True})),
    ):
        yield


class _Launcher:
    """TorchTPU's three native calls, on XLA's CPU client. It runs the very module that jax_op exported."""

    def __init__(self):
        self.modules, self.executables, self.launches = {}, {}, 0

    def lookup_custom_kernel(self, name, fingerprint):
        return fingerprint in self.modules

    def register_custom_kernel(self, name, fingerprint, serialized_mlir_module):
        self.modules[fingerprint] = serialized_mlir_module

    def call_custom_kernel(self, name, fingerprint, inputs, output_shapes, donate_argnums, device_assignment):
        import jax
        from jax.extend import backend, mlir

        client = backend.get_backend("cpu")
        if fingerprint not in self.executables:
            with jax.interpreters.mlir.make_ir_context() as context:
                module = str(mlir.deserialize_portable_artifact(self.modules[fingerprint], context))
                options = backend.get_compile_options(1, 1)
                self.executables[fingerprint] = client.compile_and_load(module, client.devices()[:1], options)
        with jax.enable_x64():
            arrays = [jax.dlpack.from_dlpack(x.detach().clone(memory_format=torch.contiguous_format)) for x in inputs]
            results = [torch.from_dlpack(x).clone() for x in self.executables[fingerprint].execute(arrays)]
        assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in output_shapes]
        self.launches += 1
        return results


_LAUNCHER = _Launcher()


@contextlib.contextmanager
def torch_tpu_on_cpu():
    """Sends CPU tensors through TorchTPU's real jax_op, with the kernels interpreted. Yields the launcher."""
    from torch_tpu._internal.pallas import pallas

    placeholder = pallas.torch_placeholder
    bridges.traced.cache_clear()
    try:
        with (
            mock.patch.object(pallas, "tpu_torch_pallas", _LAUNCHER),
            mock.patch.object(pallas, "torch_placeholder", functools.partial(placeholder, device="meta")),
            mock.patch.dict(bridges.BY_DEVICE, cpu=bridges.BY_DEVICE["tpu"]),
        ):
            yield _LAUNCHER
    finally:
        bridges.traced.cache_clear()
