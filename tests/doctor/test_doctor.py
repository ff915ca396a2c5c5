"""`megattn doctor` passes a sound installation, and fails a bad pair of versions or a back end that is wrong."""

import subprocess
import sys

import pytest

from megattn.backends.blockwise import Blockwise
from megattn.cli import main
from megattn.hardware import versions

XLA = {"torch": "2.9.1", "torch_xla": "2.9.0", "jax": "0.7.1", "jaxlib": "0.7.1", "libtpu": "0.0.21"}
TORCH_TPU = {"torch": "2.13.0+cpu", "torch-tpu": "0.2.0", "jax": "0.10.2", "jaxlib": "0.10.2", "libtpu": "0.0.50"}


def problems(found, chip=None):
    return [each.text for each in versions.findings(found, chip) if each.is_problem]


@pytest.mark.stacks("xla", "torch-tpu")
def test_this_installation_is_well(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    report = capsys.readouterr().out
    assert "blockwise, because the device is no TPU" in report and report.count("\n  ok  ") == 3
    assert versions.installed()["torch"] in report


def test_on_xla_in_a_new_process_the_reference_does_not_spring_the_trap_it_warns_of():
    pytest.importorskip("torch_xla")
    done = subprocess.run([sys.executable, "-m", "megattn", "doctor", "--device=xla"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "note: with torch_xla 2.9, an XLA backward pass fails with 'device_ready_queues_'" in done.stdout
    assert "the XLA device is no TPU" in done.stdout


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_gradient_fails(factor, monkeypatch, capsys):
    right = Blockwise.attend

    def wrong(self, call):
        if call.k.requires_grad:
            call.k.register_hook(lambda gradient: gradient * factor)
        return right(self, call)

    monkeypatch.setattr(Blockwise, "attend", wrong)
    assert main(["doctor", "--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert report.count("FAILED  training") == 2 and "ok      inference" in report


def test_an_error_is_a_result_and_an_absent_device_is_named(capsys):
    assert main(["doctor", "--device", "cpu", "--backend", "pallas_call_jax"]) == 1
    assert capsys.readouterr().out.count("ValueError: backend 'pallas_call_jax' runs on XLA tensors") == 3
    assert main(["doctor", "--device", "tpu"]) == 1
    assert "--device is tpu, but the devices here are" in capsys.readouterr().err


def test_a_bad_pair_fails_though_the_numbers_are_right(monkeypatch, capsys):
    monkeypatch.setattr(versions, "installed", lambda: XLA | {"torch": "2.13.0"})
    assert main(["doctor", "--device", "cpu"]) == 1
    assert "PROBLEM: torch_xla 2.9.0 does not import with torch 2.13.0: pip install '.[xla]'" in capsys.readouterr().out


@pytest.mark.parametrize(("found", "chip"), [(XLA, "v5e"), (TORCH_TPU, "tpu7x"), ({"torch": "2.14.1"}, None)])
def test_the_supported_stacks_have_no_problem(found, chip):
    assert not problems(found, chip)


@pytest.mark.parametrize(
    ("found", "chip", "words"),
    [
        (XLA | {"jax": "0.10.2", "jaxlib": "0.10.2"}, None, "jax 0.10.2 writes kernels too new for libtpu 0.0.21"),
        (XLA | {"jax": "0.6.2", "jaxlib": "0.6.2"}, None, "jax 0.7.1 or newer, not 0.6.2"),
        (XLA | {"jaxlib": "0.8.0"}, None, "pip install jaxlib==0.7.1"),
        (XLA, "tpu7x", "tpu7x needs jax 0.10 or newer, not 0.7.1"),
        (TORCH_TPU | {"libtpu": "0.0.42.1"}, None, "libtpu 0.0.50 or newer, not 0.0.42.1"),
        (TORCH_TPU | {"torch": "2.9.1"}, None, "torch 2.11 or newer, not 2.9.1"),
        (TORCH_TPU | {"torch_xla": "2.13.0"}, None, "give each its own environment"),
        ({"torch": "2.9.1"}, "v6e", "torch cannot reach this TPU v6e"),
        ({"torch": "2.9.1", "torch_xla": "2.9.0", "libtpu": "0.0.21"}, "v6e", "the kernels need jax on this TPU"),
    ],
)
def test_each_known_problem_is_found_alone(found, chip, words):
    (text,) = problems(found, chip)
    assert words in text
