"""Compiles the flex back end's Triton kernels for an H100, with no GPU. Run it in a process of its own.

Both passes are traced on the CPU. Their graphs then move to fake CUDA tensors, for which Inductor writes its kernels.
"""

import contextlib
import json
import re
import sys
import types
from unittest import mock

import stand_ins
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.nn.attention import flex_attention
from torch.utils._pytree import tree_map_only

import megattn
from megattn.backends.flex import kernel

SHARED_BYTES = 232_448
H100 = types.SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    shared_memory_per_block_optin=SHARED_BYTES,
    shared_memory_per_multiprocessor=233_472,
)


_OPTIONS_ON_CPU = flex_attention._apply_kernel_options


def _options_on_cuda(*arguments):
    return {**_OPTIONS_ON_CPU(*arguments), "OUTPUT_LOGSUMEXP": True}


def traced(dtype, head_size, q_len, group, backward, reads=None):
    graphs, compile_ = [], torch.compile

    def keep(graph, inputs):
        graphs.append((graph, [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]))
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=keep, decompositions=select_decomp_table())
    shapes = (1, group, q_len, head_size), (1, 1, 256, head_size), (1, 1, 256, head_size)
    q, k, v = (torch.randn(shape, dtype=getattr(torch, dtype), requires_grad=backward) for shape in shapes)
    prepared = kernel._prepared
    kernel._compiled.cache_clear()
    with (
        stand_ins.flex_as_on_cuda(),
        mock.patch.object(flex_attention, "_apply_kernel_options", _options_on_cuda),
        mock.patch.object(torch, "compile", lambda function, **_: compile_(function, backend=backend, dynamic=False)),
        mock.patch.object(kernel, "_prepared", lambda call, _: prepared(call, True)),
        mock.patch.object(kernel, "_is_on_cuda", lambda _: True),
    ):
        mask = megattn.masks.causal()
        if reads == "table":
            table = torch.randint(8, (q_len, 256), dtype=torch.int32)
            mask &= megattn.masks.from_mod(lambda b, h, i, j: table[i, j] > table[j, i])
        elif reads == "selection":
            mask &= megattn.masks.selected(torch.randint(8, (1, 1, q_len, 3)), 32)
        out = megattn.attention(q, k, v, mask, backend="flex")
        if backward:
            out.sum().backward()
    return graphs


@contextlib.contextmanager
def an_h100():
    from torch._dynamo.device_interface import CudaInterface

    with (
        mock.patch.multiple(
            torch.cuda,
            get_device_properties=lambda *_: H100,
            get_device_capability=lambda *_: (9, 0),
            current_device=lambda: 0,
            _lazy_init=lambda: None,
        ),
        mock.patch.object(CudaInterface, "get_device_properties", lambda *_: H100),
        mock.patch.object(CudaInterface.Worker, "get_device_properties", lambda *_: H100),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: "sm_90"),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
        config.patch(compile_threads=1),
    ):
        yield


def source_of(graph, examples):
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def moved(x):
        with mode:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0")

    for node in (node for module in graph.modules() for node in module.graph.nodes):
        node.args, node.kwargs = tree_map_only(torch.device, lambda _: torch.device("cuda:0"), (node.args, node.kwargs))
        if "val" in node.meta:
            node.meta["val"] = tree_map_only(torch.Tensor, moved, node.meta["val"])
    inputs = tree_map_only(torch.Tensor, moved, examples)
    with an_h100(), V.set_fake_mode(mode), V.set_debug_handler(DebugContext()):
        lowering = GraphLowering(graph, inputs)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            return lowering.codegen()[0].value


def shared_bytes(*case):
    """Returns the shared memory that each attention kernel of the case needs."""
    found = []
    for source in (source_of(*graph) for graph in traced(*case)):
        for name, text in re.findall(r"async_compile.triton\('(triton_tem\w+)', '''(.*?)'''", source, re.S):
            tuner = getattr(PyCodeCache.load(text), name)
            with an_h100(), config.patch(use_static_cuda_launcher=False):
                found += [tuner._precompile_config(each).kernel.metadata.shared for each in tuner.configs]
    return found


if __name__ == "__main__":
    print(json.dumps([shared_bytes(*case) for case in json.loads(sys.argv[1])]))
