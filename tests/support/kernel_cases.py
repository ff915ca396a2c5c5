"""Holds the kernels' JAX entry point against the oracle."""

import dataclasses
import random

import jax
import numpy as np
import oracle
import torch
from jax.experimental.pallas import tpu as pltpu

import megattn.pallas
from megattn import Tiles, Tiling

STRICT = pltpu.InterpretParams(detect_races=True, uninitialized_memory="nan", out_of_bounds_reads="raise")
SMALL = Tiling(Tiles(128, 256, 2), Tiles(128, 256, 2))


def check(case, **options):
    case = dataclasses.replace(case, stats=False)
    q, k, v, d_out, _ = (jax.numpy.asarray(x.float().numpy(), str(x.dtype)[6:]) for x in case.spoiled_tensors())
    ids = case.ids and tuple(x.numpy() for x in case.ids)
    out, pull = jax.vjp(lambda *x: megattn.pallas.attention(*x, case.mask, ids, **case.options, **options), q, k, v)
    results = zip(("out", "d_q", "d_k", "d_v"), (out, *pull(d_out)), strict=True)
    got = {name: torch.tensor(np.asarray(x, np.float32)) for name, x in results}
    assert out.dtype == q.dtype
    oracle.assert_close(got, oracle.expected(case), case.dtype)


def packed(length, batch=1, **fields):
    ids = oracle.random_ids(random.Random(5), batch, length)
    return oracle.causal_case(batch=batch, q_len=length, k_len=length, ids=(ids, ids), **fields)
