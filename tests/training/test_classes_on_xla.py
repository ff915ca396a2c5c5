"""transformers' classes, LoRA, Muon and QK-clip on virtual XLA devices. Functions without `test_` run in SPMD mode."""

import contextlib
import functools
import os
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
import torch
from classes import KEYS, publish
from mosaic import laid_out
from runs import assert_same_metrics
from survey_training import stock_model

from megattn.backends.pallas import experts as bridge
from megattn.cli import main
from megattn.hardware import xla_compat
from megattn.integrations.transformers.experts import experts_forward
from megattn.pallas import experts
from megattn.training import loop, optimizer

metrics = pytest.importorskip("torch_xla.debug.metrics")
PALLAS = ["device=xla", "model.attention.backend=pallas"]


def train(folder, *overrides):
    """Returns the compilations after each step, what the steps ran or read on the host, and each tensor's sharding."""
    compiles, on_host, shardings, train_step, tensors_of = [0], set(), {}, loop.train_step, loop.tensors_of

    def watched(*arguments):
        metrics.clear_all()
        result = train_step(*arguments)
        arguments[4].launch()
        on_host.update(metrics.executed_fallback_ops())
        compiles.append(compiles[-1] + (metrics.counter_value("UncachedCompile") or 0))
        return result

    def noted(*arguments):
        shardings.update({name: xla_compat.sharding_of(x) for name, x in tensors_of(*arguments).items()})
        return tensors_of(*arguments)

    with contextlib.chdir(folder), mock.patch.multiple(loop, train_step=watched, tensors_of=noted):
        assert main(["train", "tiny", *KEYS, "model.init_from=stock", *overrides]) == 0
    return compiles[1:], on_host, shardings


def test_experts_on_a_mesh_give_the_cpu_losses_and_new_routing_compiles_nothing(by_class, spmd, tmp_path):
    publish("gpt_oss", num_hidden_layers=1)
    keys = ["train.steps=4", "train.lr=1e-2", "train.balancing_weight=0.1", "data.validation_fraction=0"]
    keys += ["model.recompute=true", "train.optimizer=muon", "train.qk_clip=0.5"]
    assert by_class(*keys, "output_dir=cpu") == 0
    compiles, on_host, shardings = spmd(train, tmp_path, *keys, *PALLAS, "mesh.fsdp=2", "mesh.tensor=2", devices=4)
    assert compiles[3] == compiles[1] <= 2 and not on_host
    assert_same_metrics(tmp_path / "out", tmp_path / "cpu", rel=1e-4)
    of_experts = [x for name, x in shardings.items() if "gate_up_proj" in name and "bias" not in name]
    assert len(of_experts) == 2 and all(x.startswith("{devices=[4,1,1]") for x in of_experts)


def orthogonalized_on_xla(stack):
    metrics.clear_all()
    found = [optimizer._orthogonalized(torch.bfloat16, x.to("xla")).cpu() for x in (stack[0], stack)]
    return found, metrics.executed_fallback_ops()


def test_in_bfloat16_muons_iteration_is_about_as_exact_as_torchs_and_stays_on_the_device(spmd):
    """The matrix is large enough that a sum in bfloat16 would lose most of its norm."""
    weight = torch.zeros(512, 1024)
    weight.grad = torch.randn_like(weight)
    found, on_host = spmd(orthogonalized_on_xla, weight.grad[None], devices=4)
    want = optimizer._orthogonalized(torch.float32, weight.grad.clone())
    torch.optim.Muon([weight], lr=1, momentum=0).step()
    assert not on_host
    for got in found:
        assert got.dtype == torch.bfloat16 and (got - want).norm() < 2 * (weight + want).norm()


def test_keys_that_leave_a_recomputed_block_keep_their_gradient(by_class, spmd, tmp_path):
    """Gemma 4's second layer takes the first one's keys. Its embeddings are scaled, and have a padding row."""
    sharing = {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1, "pad_token_id": 256}
    publish("gemma4_text", **sharing, global_head_dim=8)
    keys = ["train.lr=1e-2", "data.validation_fraction=0", "sample.tokens=3", "sample.temperature=0"]
    assert by_class(*keys, "output_dir=cpu") == 0
    mesh = ["mesh.fsdp=2", "mesh.context=2", "model.recompute=true", "model.keep_attention=true", "train.loss_chunks=2"]
    assert not spmd(train, tmp_path, *keys, *PALLAS, *mesh, devices=4)[1]
    assert_same_metrics(tmp_path / "out", tmp_path / "cpu", rel=1e-4)
    assert (tmp_path / "out/sample.txt").read_bytes() == (tmp_path / "cpu/sample.txt").read_bytes()


def test_a_hybrids_delta_rule_stays_on_the_device(by_class, spmd, tmp_path):
    sizes = {
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
    publish("qwen3_5_text", layer_types=["linear_attention", "full_attention"], **sizes)
    keys = ["train.steps=1", "data.validation_fraction=0", "model.attention.backend=reference"]
    assert by_class(*keys, "output_dir=cpu") == 0
    assert not spmd(train, tmp_path, *keys, "device=xla", "mesh.fsdp=4", devices=4)[1]
    assert_same_metrics(tmp_path / "out", tmp_path / "cpu", rel=1e-4)


def test_scanned_blocks_take_adapters_and_report_their_logits(by_class, spmd, tmp_path):
    publish("llama")
    keys = ["train.lr=1e-2", "data.validation_fraction=0", "model.lora={rank: 2}", "train.log_max_logits=true"]
    assert by_class(*keys, "output_dir=cpu") == 0
    mesh = ["mesh.fsdp=2", "mesh.tensor=2", "model.scan_layers=true", "model.recompute=true"]
    shardings = spmd(train, tmp_path, *keys, *PALLAS, *mesh, devices=4)[2]
    assert_same_metrics(tmp_path / "out", tmp_path / "cpu", rel=1e-4)
    assert shardings["model.blocks.0.up.base_layer.weight"].startswith("{devices=[2,2]")


def with_a_faulty_kernel():
    torch.ones(1).to("xla").requires_grad_().sum().backward()  # Autograd counts the devices at its first pass.
    module = stock_model("qwen3_moe", num_hidden_layers=1).model.layers[0].mlp.experts
    given = torch.randn(9, 64), torch.randint(4, (9, 2)), torch.rand(9, 2)
    want = torch.autograd.grad(module(*given).sin().sum(), list(module.parameters()))
    kernels = {"gmm": experts.gmm, "tgmm": experts.tgmm}
    faulty = {name: lambda *a, own=own, **k: own(*a, **k).at[1].add(1) for name, own in kernels.items()}
    with mock.patch.multiple(experts, **faulty), mock.patch.dict(os.environ, MEGATTN_SELF_CHECK="1"):
        with warnings.catch_warnings(record=True) as said:
            out = experts_forward(module.to("xla"), None, *(x.to("xla") for x in given))
            got = torch.autograd.grad(out.sin().sum(), list(module.parameters()))
        bridge._kernel_is_right.cache_clear()
        bridge._traced.cache_clear()
    torch.testing.assert_close([x.cpu() for x in got], list(want))
    return [str(x.message) for x in said if "ragged dot" in str(x.message)]


def test_a_kernel_that_fails_the_self_check_gives_way_to_the_ragged_dot(spmd):
    assert len(spmd(with_a_faulty_kernel, devices=4)) == 5  # The tokens need no gradient, and the other products run.


@pytest.mark.parametrize(("chip", "dtype"), [("v5e", "bfloat16"), ("v6e", "float32")])
def test_the_grouped_matmuls_pass_mosaics_layout_passes_at_real_sizes(chip, dtype):
    """These are gpt-oss-20b's, which no tile divides."""
    of = functools.partial(jax.ShapeDtypeStruct, dtype=dtype)
    rows, sizes = of((32768, 2880)), jax.ShapeDtypeStruct((32,), jnp.int32)
    for name, options, other in (
        ("matmul", (True, None, False), of((32, 2880, 5760))),
        ("matmul", (True, None, True), of((32, 5760, 2880))),
        ("gradient", (True, None), of((32768, 5760))),
    ):
        assert len(laid_out(chip, experts.program(name, options, None, chip), rows, sizes, other)) == 1
