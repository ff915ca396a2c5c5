"""The real TPU compiler, with its default flags, on forward and backward passes for chips that are not there."""

import jax
import numpy as np
import pytest
from absent_tpu import compile_for

import megattn.pallas
from megattn import masks

pytestmark = pytest.mark.libtpu
CHIPS = ["v4", "v5e", "v5p", "v6e", *["tpu7x"] * (jax.__version_info__ >= (0, 10))]


def compile_step(chip, length, heads=(4, 1), sizes=(128, 128), dtype="bfloat16", **options):
    def step(q, k, v, d_out, ids):
        out, pull = jax.vjp(lambda *x: megattn.pallas.attention(*x, segment_ids=ids, chip=chip, **options), q, k, v)
        return out, pull(d_out)

    shapes = [(1, heads[side], length, sizes[part]) for side, part in ((0, 0), (1, 0), (1, 1), (0, 1))]
    arguments = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    compiled = compile_for(chip, step, *arguments, jax.ShapeDtypeStruct((1, length), "int32"))
    assert compiled.as_text().count('custom_call_target="tpu_custom_call"') == 2
    return compiled


@pytest.mark.parametrize("chip", CHIPS)
def test_a_million_packed_tokens_take_memory_linear_in_their_number(chip):
    memory = compile_step(chip, 1 << 20, mask=masks.causal(), softcap=50.0).memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes


@pytest.mark.parametrize(
    ("chip", "length", "options"),
    [
        ("v4", 4096, {"sizes": (256, 256), "heads": (2, 1), "mask": masks.window(1000)}),
        ("v5e", 131072, {"heads": (2, 2), "sizes": (64, 64), "mask": masks.causal() & masks.chunked(8192)}),
        ("v5p", 577, {"heads": (2, 1), "dtype": "float32", "mask": masks.per_head([masks.causal(), masks.prefix(9)])}),
        ("v6e", 300, {"sizes": (192, 128), "dtype": "float16", "mask": masks.blocks(np.eye(30), 10)}),
    ],
)
def test_other_shapes_dtypes_and_masks(chip, length, options):
    compile_step(chip, length, **options)
