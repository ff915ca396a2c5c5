"""attn-gym's mods, unchanged: against the oracle, and through the real TPU compiler."""

import functools

import jax
import oracle
import pytest
import torch
from absent_tpu import compile_for
from gym_mods import HEADS, LENGTH, MASKS, REFUSED, SCORES
from shared_cases import SMALL, every_lookup, every_operation

import megattn
from megattn import masks
from megattn.core.settings import Settings
from megattn.formulas.tracing.binding import Binding
from megattn.pallas import export, jax_compat

SIZES = {"batch": 1, "kv_heads": 1, "q_len": LENGTH, "k_len": LENGTH, "head_size": 16, "value_size": 16}


def a_mask_for_each_head():
    """One trace then serves them all."""

    def mask_mod(b, h, i, j):
        return functools.reduce(torch.logical_or, ((h == n) & mod(b, h, i, j) for n, mod in enumerate(MASKS.values())))

    return oracle.Case(heads=len(MASKS), **SIZES, mods=lambda: (mask_mod, None))


def score_case(name):
    captured, build = SCORES[name]
    return oracle.Case(heads=HEADS, **SIZES, captured=captured, mods=lambda **tensors: (None, build(**tensors)))


@pytest.mark.parametrize("name", MASKS)
def test_each_mask_on_blockwise(name):
    oracle.check(oracle.Case(heads=HEADS, **SIZES, mods=lambda: (MASKS[name], None)), backend="blockwise")


def test_each_mask_on_pallas():
    case = a_mask_for_each_head()
    each = oracle.Case(heads=len(MASKS), **SIZES, mask=masks.per_head(map(masks.from_mod, MASKS.values())))
    oracle.assert_close(oracle.actual(each, backend="pallas", tiling=SMALL), oracle.expected(case), case.dtype)


@pytest.mark.parametrize("name", SCORES)
def test_each_score_mod(name):
    case = score_case(name)
    want = oracle.expected(case)
    for options in ({"backend": "blockwise"}, {"backend": "pallas", "tiling": SMALL}):
        oracle.assert_close(oracle.actual(case, **options), want, case.dtype)


@pytest.mark.parametrize("words", REFUSED)
def test_what_is_not_pointwise_is_refused(words):
    x, given = torch.zeros(1, HEADS, LENGTH, 8), REFUSED[words]
    mask = masks.from_mod(given["mask_mod"]) if "mask_mod" in given else None
    with pytest.raises(ValueError, match=rf"(?s)({words}).*attn_gym"):
        megattn.attention(x, x, x, mask, score_mod=given.get("score_mod"))


def every_score_mod():
    cases = [*map(score_case, SCORES), every_operation(), every_lookup(1, HEADS, 1, LENGTH, LENGTH)]
    tensors = ({k: x.clone().requires_grad_(x.is_floating_point()) for k, x in case.captured.items()} for case in cases)
    each = [case.mods(**own)[1] for case, own in zip(cases, tensors, strict=True)]
    return lambda score, *indices: sum(mod(score, *indices) for mod in each)


@pytest.mark.libtpu
@pytest.mark.parametrize("chip", ["v5e", "v6e"])
def test_the_tpu_compiler_takes_them_all(chip):
    settings = compile_mods(chip, LENGTH, masks.from_mod(a_mask_for_each_head().mods()[0]), every_score_mod())
    assert {each.along for each in settings.captured if each.trained} == {"query", "key", "diagonal", "pair"}


@pytest.mark.libtpu
def test_a_long_relative_bias_compiles_for_the_smallest_vmem():
    assert compile_mods("v4", 131072, masks.causal(), megattn.mods.RelativeBias(HEADS)).trained() == [0]


def compile_mods(chip, length, mask, score_mod):
    binding = Binding((1, HEADS, length, length), torch.device("cpu"), torch.float32)
    settings = Settings(mask, 0.1, tiling=SMALL).traced(binding, score_mod)
    program = export.program(settings, ("q", "k", "v", *["captured"] * len(binding.tensors)), chip)

    def step(q, *captured):
        operands = q, q, q, *captured
        return program(*operands, *program(*operands), q)

    shapes = [((1, HEADS, length, 128), "bfloat16"), *((x.shape, str(x.dtype)[6:]) for x in binding.tensors)]
    jax_compat.older_mosaic_ir.keep()
    compiled = compile_for(chip, step, *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    assert compiled.as_text().count('custom_call_target="tpu_custom_call"') == 2
    return settings
