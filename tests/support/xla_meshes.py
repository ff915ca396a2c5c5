"""Meshes of virtual XLA devices, and a look at the programs that run on them."""

import re

import numpy as np
import pytest

xs = pytest.importorskip("torch_xla.distributed.spmd")
SHUFFLED = [3, 6, 0, 5, 7, 1, 4, 2]


def make_mesh(order=None, **axes):
    return xs.Mesh(np.array(order or range(np.prod(list(axes.values())))), tuple(axes.values()), tuple(axes))


def kernel_operands(hlo):
    """The shapes of each kernel's floating-point operands."""
    calls = re.findall(r'"tpu_custom_call", operand_layout_constraints=\{(.*?\})\}', hlo)
    return [re.findall(r"bf16\[([\d,]+)\]", call) for call in calls]
