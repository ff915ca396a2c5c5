"""Checkpointing, memory budgets, torch.func, forward mode and second derivatives: each is right, or refused by name."""

import functools

import pytest
import stand_ins
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import megattn
from megattn import masks

pytestmark = pytest.mark.stacks("xla", "torch-tpu")
X = torch.randn(3, 1, 2, 12, 16, generator=torch.Generator().manual_seed(0))
SLOPES = torch.tensor([0.3, -0.2])
PATHS = {
    "blockwise": ("blockwise", masks.window(7)),
    "fused": ("blockwise", masks.causal()),
    "pallas": ("pallas", masks.window(7)),
    "flex": ("flex", masks.window(7)),
}


def attend(backend, mask, x, **options):
    return megattn.attention(x, x * 0.5, x.sin(), mask, backend=backend, **options)


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, X[1]))).tangent


def penalty(f, x):
    """The cotangent of a plain sum needs no gradient, which is when torch may give zeros in silence."""
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(f(x).sum() + x.square().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


def loss(f):
    return lambda x: f(x).square().sum()


FIRST_ORDER = {
    "grad": lambda f, x: torch.func.grad(loss(f))(x),
    "vmap": lambda f, x: torch.vmap(f, in_dims=1)(X.transpose(0, 1)),
    "per-sample gradients": lambda f, x: torch.vmap(torch.func.grad(loss(f)))(X),
    "jacrev": lambda f, x: torch.func.jacrev(lambda x: f(x)[0, 0, -1, :3])(x),
    "vjp": lambda f, x: torch.func.vjp(f, x)[1](X[1]),
    "a gradient that keeps its graph": lambda f, x: torch.autograd.functional.vjp(f, x, X[1], create_graph=True),
}
BEYOND = {
    "hvp": lambda f, x: torch.autograd.functional.hvp(loss(f), x, X[1])[1],
    "vhp": lambda f, x: torch.autograd.functional.vhp(loss(f), x, X[1])[1],
    "jvp by two backward passes": lambda f, x: torch.autograd.functional.jvp(f, x, X[1])[1],
    "a gradient penalty": penalty,
    "grad of grad": lambda f, x: torch.func.grad(loss(torch.func.grad(loss(f))))(x),
    "func.jvp": lambda f, x: torch.func.jvp(f, (x,), (X[1],))[1],
    "jvp of grad": lambda f, x: torch.func.jvp(torch.func.grad(loss(f)), (x,), (X[1],))[1],
    "dual tensors": dual,
}


@pytest.mark.parametrize("path", ["blockwise", "fused", "pallas"])
@pytest.mark.parametrize("tool", FIRST_ORDER)
def test_first_order_transforms_equal_the_reference(tool, path):
    backend, mask = PATHS[path]
    got, want = (FIRST_ORDER[tool](functools.partial(attend, each, mask), X[0]) for each in (backend, "reference"))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_torch_func_reaches_sinks_and_the_tensors_of_a_mod():
    def gradients(backend):
        def run(slopes, sinks):
            def score_mod(s, b, h, i, j):
                return s + slopes[h] * (i - j)

            return attend(backend, masks.causal(), X[0], score_mod=score_mod, sinks=sinks).square().sum()

        if backend == "reference":
            leaves = [SLOPES.clone().requires_grad_() for _ in range(2)]
            return torch.autograd.grad(run(*leaves), leaves)
        return torch.func.grad(run, (0, 1))(SLOPES, SLOPES)

    torch.testing.assert_close(gradients("blockwise"), gradients("reference"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("tool", BEYOND)
def test_other_derivatives_are_refused_naming_the_reference(tool, path):
    with stand_ins.flex_as_on_cuda(), pytest.raises((RuntimeError, ValueError), match=r"has no .*'reference'"):
        BEYOND[tool](functools.partial(attend, *PATHS[path]), X[0])


@pytest.mark.parametrize("path", ["blockwise", "pallas"])
def test_the_older_vmap_is_refused_naming_the_reference(path):
    with pytest.raises(RuntimeError, match=r"no batched backward pass.*jacrev.*'reference'"):
        torch.autograd.functional.jacobian(functools.partial(attend, *PATHS[path]), X[0], vectorize=True)


@pytest.mark.parametrize("backend", ["blockwise", "reference"])
def test_a_mods_tensor_gets_its_gradient_through_vmap(backend):
    def run(slopes):
        return attend(backend, masks.causal(), X[0], score_mod=lambda s, b, h, i, j: s * slopes[h]).square().sum()

    many = torch.stack([SLOPES, -SLOPES]).requires_grad_()
    got, want = (torch.autograd.grad(x, many) for x in (torch.vmap(run)(many).sum(), run(many[0]) + run(many[1])))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_transforms_under_torch_compile_are_right_or_refused():
    f, reference = (functools.partial(attend, backend, masks.window(7)) for backend in ("blockwise", "reference"))
    compiled = torch.compile(lambda x: FIRST_ORDER["grad"](f, x), backend="aot_eager")
    torch.testing.assert_close(compiled(X[0]), FIRST_ORDER["grad"](reference, X[0]), rtol=1e-4, atol=1e-4)
    with pytest.raises(RuntimeError, match=r"has no forward-mode .*'reference'"):
        torch.compile(lambda x: BEYOND["func.jvp"](f, x), backend="aot_eager")(X[0])


def test_the_reference_has_them():
    def run(x, slopes):
        ids, score_mod = torch.tensor([[0, 0, 0, 1, -1]]), lambda s, b, h, i, j: s * slopes[h]
        return attend("reference", masks.window(2), x, segment_ids=ids, score_mod=score_mod, sinks=slopes, softcap=3.0)

    inputs = [x.double().requires_grad_() for x in (X[0, :, :, :5, :2], SLOPES)]
    assert torch.autograd.gradcheck(run, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, inputs)


@pytest.mark.parametrize("path", ["blockwise", "fused", "pallas"])
@pytest.mark.parametrize("saved", ["bmm", "forward", "randint", ""])
def test_selective_checkpointing_gives_the_same_gradients(saved, path):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if saved in str(op) else CheckpointPolicy.PREFER_RECOMPUTE

    run = functools.partial(attend, *PATHS[path], dropout=0.0 if path == "fused" else 0.5)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    gradients = []
    for each in (run, functools.partial(checkpoint, run, use_reentrant=False, context_fn=contexts)):
        torch.manual_seed(0)
        x = X[0].clone().requires_grad_()
        gradients.append(torch.autograd.grad(each(x).square().sum(), x))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_the_flop_counter_still_sees_the_matmuls():
    with FlopCounterMode(display=False) as counter:
        attend(*PATHS["blockwise"], X[0])
    assert counter.get_total_flops() == 2 * 2 * 2 * 12 * 12 * 16


def dropped_weights(v, q, backend):
    """With the identity for v the output is the weights, so dv must be its transpose times the cotangent."""
    return megattn.attention((q @ q.mT @ q).tanh(), q, v, masks.causal(), dropout=0.5, backend=backend)


def check_dropout_gradient(run, backend):
    torch.compiler.reset()
    v, q, cotangent = torch.eye(64)[None, None].requires_grad_(), *torch.randn(2, 1, 1, 64, 64)
    out, again = (run(v, q.requires_grad_(), backend) for _ in range(2))
    assert not torch.equal(out, again)
    torch.testing.assert_close(torch.autograd.grad(out, v, cotangent)[0], out.mT @ cotangent)


@pytest.mark.parametrize(
    ("backend", "compiler", "budget"),
    [
        *(("blockwise", "aot_eager", budget) for budget in (0.01, 0.5, 1.0)),
        ("blockwise", "inductor", 0.01),
        ("blockwise", "inductor", 0.5),
        ("reference", "aot_eager", 0.01),
        ("pallas", "aot_eager", 0.01),
    ],
)
def test_dropout_under_a_memory_budget(backend, compiler, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        check_dropout_gradient(torch.compile(dropped_weights, backend=compiler, fullgraph=True), backend)


@pytest.mark.parametrize("selective", [False, True])
def test_dropout_in_a_compiled_checkpoint(selective):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])
    options = {"use_reentrant": False} | ({"context_fn": contexts} if selective else {})
    run = torch.compile(lambda *x: checkpoint(dropped_weights, *x, **options), backend="aot_eager", fullgraph=True)
    check_dropout_gradient(run, "blockwise")


def test_a_budget_of_nothing_breaks_the_graph_or_is_refused_by_name():
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        check_dropout_gradient(torch.compile(dropped_weights, backend="aot_eager"), "blockwise")
        with pytest.raises(Exception, match=r"activation_memory_budget of 0.*use a budget above 0"):
            check_dropout_gradient(torch.compile(dropped_weights, backend="aot_eager", fullgraph=True), "blockwise")
