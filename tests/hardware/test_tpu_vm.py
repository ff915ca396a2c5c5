"""Each entry point on a stand-in TPU VM, with nothing set that a user would not set."""

import json
import re

import pytest
from tpu_vm import HAS_XLA, Vm

on_both_stacks = pytest.mark.stacks("xla", "torch-tpu")
IR_VERSION = 7 if HAS_XLA else 11  # the newest of Mosaic's IR that the stack's libtpu is known to read
DEVICE = "xla" if HAS_XLA else "cpu"

LIBRARY = """
import copy, logging, sys
import oracle, torch, megattn
from megattn import masks

logging.basicConfig()
logging.getLogger("megattn").setLevel(logging.INFO)
device = sys.argv[1]
if device == "xla":
    import torch_xla
    torch_xla.device()

# A division that is no shift, and a layout of blocks, make newer releases of JAX look the chip up.
case = oracle.causal_case(batch=1, heads=2, kv_heads=1, q_len=128, k_len=128, dtype=torch.bfloat16, stats=False)
case.mask &= masks.blocks([[True, True], [True, True]], 100)
case.mods = lambda: (lambda b, h, i, j: i // 100 == j // 100, None)
oracle.check(case, device)

def same_as_on_the_cpu(module, original, x):
    got = module.to(device)(x.to(device))
    torch.testing.assert_close(getattr(got, "logits", got).cpu(), original, atol=1e-4, rtol=0)

config = dict(hidden_size=32, num_attention_heads=2)
layer, x = megattn.SparseSelfAttention(megattn.AttentionConfig(**config)), torch.randn(1, 100, 32)
plain = megattn.SparseSelfAttention(megattn.AttentionConfig(**config, backend="reference"))
plain.load_state_dict(layer.state_dict())
same_as_on_the_cpu(layer, plain(x), x)

class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.c_attn, self.c_proj = torch.nn.Linear(32, 96), torch.nn.Linear(32, 32)
        self.attn_dropout, self.resid_dropout = torch.nn.Dropout(0.0), torch.nn.Dropout(0.0)
        self.n_head, self.n_embd, self.dropout = 2, 32, 0.0

    def forward(self, x):
        q, k, v = (part.unflatten(2, (2, 16)).transpose(1, 2) for part in self.c_attn(x).split(32, 2))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(out.transpose(1, 2).flatten(2))

model, x = torch.nn.Sequential(Attention()).eval(), torch.randn(2, 60, 32)
original = model(x)
megattn.swap_attention(model)
same_as_on_the_cpu(model, original, x)

if device == "xla":
    from jax._src import cloud_tpu_init
    assert cloud_tpu_init.running_in_cloud_tpu_vm, "JAX does not take this for a TPU VM, or was left thinking so"
"""


def succeeded(done):
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


@on_both_stacks
def test_attention_the_layer_and_a_swap_check_their_kernels_and_are_right(tmp_path):
    vm = Vm(tmp_path)
    shown = succeeded(vm.python("-c", LIBRARY, DEVICE))
    for shape in ("[1, 2, 128, 32]", "[1, 2, 100, 16]", "[2, 2, 60, 16]"):
        assert re.search(rf"The self-check passed: pallas on v6e for \w+ q {re.escape(shape)}", shown)
    assert "self-check failed" not in shown and {kernel.version for kernel in vm.kernels()} == {IR_VERSION}


# These shrink the weights and the data. Attention keeps its heads, its length, its rows and its mesh.
SHALLOW = ["model.num_layers=2", "model.ffn_hidden_size=128", "model.vocab_size=512", "data.path=text.jsonl"]
SHALLOW += [
    "model.attention.hidden_size=128",
    "data.tokenizer=bytes",
    "data.separator=null",
    "train.checkpoint_every=null",
]
PODS = {
    "llama3_8b": ("v6e", 128, "rows of ones, clearing, native exp2, RoPE; backward 128 x 1024 x 8, tails, turned sums"),
    "llama3_8b_v5e": ("v5e", 128, "forward 128 x 640 x 8, tails, clearing, native exp2, RoPE"),
    "llama3_8b_128k": ("v6e", 128, "streamed keys"),
    "gemma2_9b": ("v6e", 256, "window(4095, 0)"),
    "sparse_8b_128k": ("v6e", 128, "forward gathering, native exp2; backward gathering"),
}


@pytest.mark.parametrize("name", PODS)
def test_a_pod_config_hands_the_compiler_a_step_with_the_very_kernels_that_were_checked(name, tmp_path):
    chip, head_size, layout = PODS[name]
    vm = Vm(tmp_path, chip, chips=64, runs=False)
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": f"{n} " * 2000}) + "\n" for n in range(50)))
    shown = succeeded(vm.python("-m", "megattn", "train", name, *SHALLOW, f"model.attention.kv_channels={head_size}"))
    assert re.search(r"The compiler gets [1-9]\d* kernel calls", shown) and "self-check failed" not in shown
    assert layout in "".join(re.findall(f"The self-check passed: pallas on {chip} .*", shown))
    checked, in_step = ({x.digest for x in vm.kernels() if x.in_check == side} for side in (True, False))
    assert checked == in_step and len(checked) >= 2 and {x.version for x in vm.kernels()} == {IR_VERSION}


def test_check_estimates_a_step_and_runs_nothing(tmp_path):
    vm = Vm(tmp_path, chips=4)
    shown = succeeded(vm.python("-m", "megattn", "check", "tiny", "--topology=v5e-4", "--quick", "--documents=one"))
    assert "tokens/s" in shown and {(x.version, x.in_check) for x in vm.kernels()} == {(IR_VERSION, False)}


@on_both_stacks
def test_doctor_names_a_kernel_that_needed_its_fallback(tmp_path):
    done = Vm(tmp_path, "v5e", TPU_VM_BREAKS_CLEARING="1").python("-m", "megattn", "doctor")
    assert "pallas, because the device is a TPU" in done.stdout, done.stdout[-6000:]
    rows = re.findall(r"FAILED  (?:training|inference).*?: out (\S+?)[,.] .*steps down to the plain", done.stdout)
    assert done.returncode == 1 and len(rows) == 3 and all(float(error) < 2e-2 for error in rows), done.stdout[-6000:]


FULL_DOCTOR = """
import sys
from megattn.doctor import features

found = features.describe("auto")
print(found["configs"])
for name in sys.argv[1:] or found["configs"]:
    print(features.check_config(name, found["kind"]))
"""


@on_both_stacks
def test_the_full_doctor_reaches_every_kernel_path_of_the_shipped_configs(tmp_path):
    """On torch_xla, the test of the pod configs has already lowered their kernels."""
    vm = Vm(tmp_path, runs=False)
    shown = succeeded(vm.python("-c", FULL_DOCTOR, *["tiny"] * HAS_XLA))
    assert all(f"'{name}'" in shown for name in PODS) and "'passed': True" in shown and "'passed': False" not in shown
    paths = ["128 x 1024 x 8", "RoPE", "QK norm", "tails", "rows of ones", "turned sums", "streamed keys", "gathering"]
    assert all(path in shown for path in (["clearing"] if HAS_XLA else paths))
    assert {kernel.version for kernel in vm.kernels()} == {IR_VERSION}


@on_both_stacks
def test_tune_rejects_a_broken_default_and_training_takes_its_winner(tmp_path):
    vm = Vm(tmp_path, TPU_VM_BREAKS_CLEARING="1")
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": f"{n} " * 20}) + "\n" for n in range(200)))
    run = ["tiny", "data.path=text.jsonl", "data.seq_length=128", "model.layer_pattern=[]", "model.num_layers=1"]
    run += ["model.attention.num_attention_heads=2", "model.attention.num_query_groups=1", "train.batch_size=2"]
    tuned = succeeded(vm.python("-m", "megattn", "tune", *run))
    assert "the default: rejected, since it differs from plain attention" in tuned
    assert re.search(r"The winner is .*without (clearing|every tuned path), at [\d.]+ ms; the default was rej", tuned)
    rest = ["train.steps=2", "train.batch_size=4", "sample.tokens=0", "data.validation_fraction=0", f"device={DEVICE}"]
    trained = succeeded(vm.python("-m", "megattn", "train", *run, *rest))
    assert "The self-check passed" in trained and "clearing" not in trained and "self-check failed" not in trained
