"""A back end gets only the features that it lists, and a faulty one is refused when it is registered."""

import re
from pathlib import Path

import pytest
import torch

import megattn
from megattn.backends import Backend, Result, register, registry
from megattn.backends.interface import FEATURES

X = torch.ones(1, 1, 4, 2)


def backend(**members):
    members = {"name": "mine", "supports": set(), "attend": lambda self, call: Result(call.v.clone())} | members
    return type("Mine", (Backend,), members)()


@pytest.fixture(autouse=True)
def _forget_registrations():
    yield
    registry.REGISTERED.pop("mine", None)


@pytest.mark.parametrize(
    ("feature", "x", "options"),
    [
        ("mask", X, {"mask": megattn.masks.causal()}),
        ("backward", X.clone().requires_grad_(), {}),
        ("float64", X.double(), {}),
        ("tiling", X, {"tiling": megattn.Tiling()}),
    ],
)
def test_a_feature_is_refused_until_it_is_listed(feature, x, options):
    register(backend())
    with pytest.raises(ValueError, match=f"'mine' has no {feature}|{feature} is for the back end 'pallas', not 'mine'"):
        megattn.attention(x, x, x, backend="mine", **options)
    register(backend(supports={feature}))
    assert megattn.attention(x, x, x, backend="mine", **options).equal(x)


def test_a_layer_can_name_it_and_its_obstacle_is_heard():
    register(backend(supports={"mask", "backward"}, obstacle=lambda self, call, device: f"kernel for {device}"))
    layer = megattn.SparseSelfAttention(megattn.AttentionConfig(8, 2, backend="mine"))
    with pytest.raises(ValueError, match="backend 'mine' has no kernel for cpu"):
        layer(torch.ones(1, 4, 8))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (type(backend()), "takes an instance"),
        (backend(name="pallas"), "other than auto, pallas"),
        (backend(supports="mask"), "must be a set of feature names, got 'mask'"),
        (backend(supports={"soft_cap"}), "'soft_cap', which is no feature; did you mean softcap"),
    ],
)
def test_a_faulty_back_end_is_refused(given, words):
    with pytest.raises((TypeError, ValueError), match=words):
        register(given)


def test_the_manual_explains_every_feature_and_the_built_in_back_ends_list_no_other():
    table = (Path(__file__).parents[2] / "docs/architecture.md").read_text().split("| Feature |")[1].split("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", table, re.M)))) == FEATURES
    assert set().union(*(each.supports for each in registry.REGISTERED.values())) == FEATURES
