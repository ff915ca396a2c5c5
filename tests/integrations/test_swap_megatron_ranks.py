"""A real Megatron-Core GPTModel under tensor and context parallelism, against its stock attention on whole rows."""

import contextlib
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import get_batch_on_this_cp_rank
from ranks import on_ranks

from megattn import masks
from megattn.swap import CoreAttention


def build(context, core=None, **changes):
    """Megatron draws whole weights on the CPU and keeps this rank's part, so all these models are one."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(2, context_parallel_size=context, create_gloo_process_groups=False)
    settings = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2}
    settings |= {"attention_dropout": 0.0, "hidden_dropout": 0.0, "init_method_std": 0.2, "normalization": "RMSNorm"}
    settings |= {"tensor_model_parallel_size": 2, "context_parallel_size": context, "softmax_type": "learnable"}
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    if core is not None:
        spec.submodules.self_attention.submodules.core_attention = core
    torch.manual_seed(0)
    config = TransformerConfig(**settings | changes, use_cpu_initialization=True)
    return GPTModel(config, spec, vocab_size=64, max_sequence_length=512, position_embedding_type="rope")


def tokens_of(length):
    return torch.randint(64, (1, length), generator=torch.Generator().manual_seed(0))


def hiding(length, predicate=lambda i, j: j <= i):
    return ~predicate(torch.arange(length)[:, None], torch.arange(length))[None, None]


def results(model, logits):
    """Sums the gradients over the context ranks, as Megatron's own data parallelism does."""
    gradients = torch.autograd.grad(logits.sin().sum() / 64, list(model.parameters()))
    for gradient in gradients:
        dist.all_reduce(gradient, group=parallel_state.get_context_parallel_group())
    return logits.detach(), gradients


def own(**batch):
    return get_batch_on_this_cp_rank(batch).values()


def check_rows(length, core=CoreAttention, predicate=None, dense=False, **changes):
    tokens, hidden = tokens_of(length), hiding(length) if predicate is None else hiding(length, predicate)
    stock = build(1)
    logits, gradients = results(stock, stock(tokens, None, hidden))
    for context in (2,) if changes or predicate else (1, 2):
        model = build(context, core, **changes)
        part, rows, want = own(tokens=tokens, attention_mask=hidden, logits=logits)
        got = results(model, model(part, None, rows if dense else None))
        torch.testing.assert_close(got, (want, gradients), atol=1e-4, rtol=1e-3)


def check_packed(lengths, **changes):
    stock, documents = build(1), tokens_of(sum(lengths)).split(lengths, 1)
    each = [stock(tokens, None, hiding(tokens.shape[1])) for tokens in documents]
    _, gradients = results(stock, torch.cat(each, 1))
    model = build(2, CoreAttention, **changes)
    parts, want = zip(*(own(tokens=x, logits=y.detach()) for x, y in zip(documents, each, strict=True)), strict=True)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    packing = PackedSeqParams("thd", offsets, offsets, max_seqlen_q=max(lengths), max_seqlen_kv=max(lengths))
    got = results(model, model(torch.cat(parts, 1), None, None, packed_seq_params=packing))
    torch.testing.assert_close(got, (torch.cat(want, 1), gradients), atol=1e-4, rtol=1e-3)


def check_refusals():
    with pytest.raises(ValueError, match=r"cp_comm_type is 'a2a\+p2p'"):
        CoreAttention(build(2, CoreAttention).config, 1, None, "self", cp_comm_type="a2a+p2p")
    core, x = build(2, CoreAttention).decoder.layers[0].self_attention.core_attention, torch.zeros(6, 1, 2, 8)
    with pytest.raises(ValueError, match="no attention_bias"):
        core(x, x, x, None, attention_bias=torch.zeros(1, 1, 6, 12))
    with pytest.raises(ValueError, match="no cached keys"):
        core(x[:2], x, x, None)
    offsets = torch.tensor([0, 5, 12])
    with pytest.raises(ValueError, match=r"multiple of 4, got \[5, 7\]"):
        core(x[:, 0], x[:, 0], x[:, 0], None, packed_seq_params=PackedSeqParams("thd", offsets, offsets))


def check_all():
    tensor = torch.tensor
    torch.tensor = lambda *args, pin_memory=False, **kwargs: tensor(*args, **kwargs)
    torch.cuda.current_device, torch.Tensor.cuda = lambda: "cpu", lambda x, **_: x
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: contextlib.nullcontext()
    # Megatron asks for dozens of groups for each layout, and would compile its small fused functions.
    new_group, made = dist.new_group, {}
    dist.new_group = lambda ranks, **_: made.get(tuple(ranks)) or made.setdefault(tuple(ranks), new_group(ranks))
    torch.compiler.set_stance("force_eager")
    check_rows(24)
    check_rows(512, cp_comm_type="p2p")  # Megatron's order is then ours, and no tokens are traded.
    check_rows(24, functools.partial(CoreAttention, mask=masks.window(5)), lambda i, j: (j <= i) & (i - j <= 5))
    for kind in ("p2p", "all_gather", "a2a"):
        check_rows(24, predicate=lambda i, j: (j <= i) | (j < 9), dense=True, cp_comm_type=kind)
        check_packed([8, 4, 20], cp_comm_type=kind)
    check_packed([300, 12, 200])
    check_refusals()


def test_two_tensor_ranks_by_two_context_ranks(tmp_path):
    on_ranks(check_all, 4, tmp_path)
