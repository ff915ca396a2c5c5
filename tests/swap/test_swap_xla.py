"""A swapped model trains on a real torch_xla SPMD mesh. The function without `test_` runs in that process."""

import warnings

import numpy as np
import pytest
import torch
from layer_kinds import assert_near
from nano_models import GPT, IDS
from tiny_models import POSITIONS, TOKENS, assert_same, build, swapped

import megattn
from megattn.hardware import xla_compat

torch_xla = pytest.importorskip("torch_xla")
xs = pytest.importorskip("torch_xla.distributed.spmd")
metrics = pytest.importorskip("torch_xla.debug.metrics")


def batch(step):
    """Other documents and other padding in each row and step, and the dense mask that says the same."""
    tokens = torch.randint(3, 64, (4, 32), generator=torch.Generator().manual_seed(step))
    index, sizes = torch.arange(32), torch.arange(4)[:, None] * 3 + 5 + step
    real, documents = index < 33 - sizes // 2, index // sizes
    visible = (documents[:, :, None] == documents[:, None]) & (index <= index[:, None])
    inputs = {"input_ids": tokens, "position_ids": index % sizes, "labels": tokens.masked_fill(~real, -100)}
    return inputs, real.long(), torch.where(visible, 0.0, -1e30)[:, None]


def step(model, inputs):
    model.zero_grad()
    loss = model(**inputs, use_cache=False).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.3).step()
    return loss.detach()


def train_on_the_mesh():
    mesh, eager = xs.Mesh(np.arange(8), (4, 2), ("data", "tensor")), build("llama").train()
    sharding = megattn.Sharding(mesh, batch="data", heads="tensor")
    model, got, want = swapped(eager, backend="pallas", sharding=sharding).to("xla"), [], []
    for number in range(5):
        if number == 2:
            assert metrics.counter_value("UncachedCompile") > 0
            metrics.clear_all()
        inputs, real, dense = batch(number)
        want.append(step(eager, inputs | {"attention_mask": dense}))
        inputs = {name: x.to("xla") for name, x in (inputs | {"attention_mask": real}).items()}
        for x in inputs.values():
            xs.mark_sharding(x, mesh, ("data", None))
        got.append(step(model, inputs))
        if number == 0:
            assert "megattn" in torch_xla._XLAC._get_xla_tensors_hlo(got)
        torch_xla.sync(wait=True)
    assert metrics.counter_value("CachedCompile") == 3
    assert metrics.counter_value("UncachedCompile") is None
    assert metrics.metric_data("TransferFromDeviceTime") is None
    assert not metrics.executed_fallback_ops()
    torch.testing.assert_close([x.cpu() for x in got], want, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        {name: x.cpu() for name, x in model.state_dict().items()}, eager.state_dict(), atol=1e-4, rtol=0
    )


def train_with_checkpointing():
    """The recomputation must draw the dropout that the forward pass drew, both megattn's and torch's own."""
    tokens, results = batch(0)[0]["input_ids"].to("xla"), []
    for reentrant in (None, False, True):
        model = (
            swapped(build("gpt2", attn_pdrop=0.3, resid_pdrop=0.3, num_hidden_layers=1), backend="reference")
            .train()
            .to("xla")
        )
        if reentrant is not None:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        torch_xla.manual_seed(0)
        model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens, use_cache=False).loss.backward()
        graph = torch_xla._XLAC._get_xla_tensors_hlo([x.grad for x in model.parameters()])
        assert ("opt-barrier" in graph) == (reentrant is not None)
        torch_xla.sync()
        results.append({name: x.grad.cpu() for name, x in model.named_parameters()})
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


def test_transformers_own_checkpointing_gives_the_same_gradients(spmd):
    spmd(train_with_checkpointing)


def nanogpt_on_xla():
    plain = GPT(flash=False)
    model = swapped(plain, backend="pallas").to("xla")
    got, want = model(IDS.to("xla"))[0], plain(IDS)[0]
    graph = torch_xla._XLAC._get_xla_tensors_hlo([got])
    assert "[2,2,12,8]" in graph and "[2,12,48]" not in graph  # The joined projection never exists.
    for result in (got, want):
        result.square().sum().backward()
    for found, wanted in zip(
        (got, *(x.grad for x in model.parameters())), (want, *(x.grad for x in plain.parameters())), strict=True
    ):
        assert_near(found, wanted)


def test_a_swapped_nanogpt_projects_straight_into_the_kernels_layout(spmd):
    spmd(nanogpt_on_xla)


def redirected_on_a_mesh():
    plain, mesh = GPT(), xs.Mesh(np.arange(8), (2, 2, 2), ("data", "tensor", "context"))
    model = swapped(plain, backend="pallas", sharding=megattn.Sharding(mesh, batch="data", heads="tensor")).to("xla")
    with megattn.record(model, weights=True) as records:
        got = model(IDS.to("xla"), segment_ids=IDS.to("xla"))[0]
    assert "megattn" in torch_xla._XLAC._get_xla_tensors_hlo([got])
    assert_near(got, torch.cat([plain(x)[0] for x in IDS.split([5, 7], 1)], 1))
    assert_near(records[1].entropy, torch.special.entr(records[1].weights.cpu()).sum(3).mean((0, 2)))


def test_a_redirected_call_is_sharded_and_can_be_recorded(spmd):
    spmd(redirected_on_a_mesh)


def pack_on_xla():
    real, positions = torch.ones_like(TOKENS).to("xla"), POSITIONS.to("xla")
    eager = build("gpt2")
    got = swapped(eager, backend="reference").to("xla")(
        TOKENS.to("xla"), segment_ids=(POSITIONS == 0).cumsum(1).to("xla")
    )
    assert_same(got.logits.cpu(), torch.cat([eager(part).logits for part in TOKENS.split([4, 6], 1)], 1))
    hybrid = swapped(build("qwen3_next"), backend="reference").to("xla")
    with pytest.raises(ValueError, match="carries state"):
        hybrid(TOKENS.to("xla"), attention_mask=real, position_ids=positions)


def test_documents_are_parted_or_refused_on_xla_too(spmd):
    spmd(pack_on_xla)


def test_training_on_packed_rows_follows_eager_and_compiles_only_while_warming_up(spmd):
    spmd(train_on_the_mesh)


def check_with_a_tpus_rounding():
    from torch_xla.backends import get_mat_mul_precision

    def rounded(_, inputs):
        """What a TPU does to the operands of a float32 matmul. The noise stands for another order of summation."""
        if get_mat_mul_precision() == "highest":
            return inputs
        noise = 1 + 1e-3 * torch.randn(inputs[0].shape).to("xla")
        return (inputs[0] * noise).bfloat16().float()

    xla_compat.set_matmul_precision("default")
    model, tokens = build("llama").to("xla"), TOKENS.to("xla")
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(rounded)
    megattn.swap_attention(model, backend="reference", check=tokens)
    return get_mat_mul_precision()


def test_the_check_multiplies_float32_in_full_and_restores_the_setting(spmd):
    assert spmd(check_with_a_tpus_rounding) == "default"


def without_a_sharding():
    import peft

    from megattn.backends import dispatch

    mesh, tokens, seen = xs.Mesh(np.arange(8), (4, 2), ("fsdp", "tensor")), batch(0)[0]["input_ids"], []
    layer, model = megattn.SparseSelfAttention(megattn.AttentionConfig(32, 4)), swapped(build("llama"))
    hidden = torch.randn(4, 32, 32)
    want = layer(hidden), model(tokens).logits
    layer, model = layer.to("xla"), model.to("xla")
    calls = [lambda: layer(hidden.to("xla")), lambda: model(tokens.to("xla")).logits]
    for call in calls:
        with pytest.warns(UserWarning, match="has no sharding for this SPMD mesh"):
            call()
    xs.set_global_mesh(mesh)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("error", "megattn")
        patch.setattr(dispatch, "attend", lambda *x, attend=dispatch.attend: seen.append(x[2]) or attend(*x))
        for call, wanted in zip(calls, want, strict=True):
            assert_same(call().cpu(), wanted)
    xs.set_global_mesh(None)
    assert {(x.batch, x.heads) for x in seen} == {(("fsdp",), ("tensor",))}

    layer = megattn.SparseSelfAttention(megattn.AttentionConfig(32, 4), megattn.Sharding(mesh, "fsdp", "tensor"))
    peft.get_peft_model(layer, peft.LoraConfig(target_modules=["linear_qkv"])).to("xla")
    assert "devices=[2,1" in torch_xla._XLAC._get_xla_sharding_spec(layer.linear_qkv.base_layer.weight)


def test_attention_finds_the_global_mesh_or_says_that_it_has_none(spmd):
    spmd(without_a_sharding)
