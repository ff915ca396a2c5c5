"""`megattn doctor --full` at its small size, and what it does with wrong kernels, crashes and private words."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from megattn.backends.blockwise import Blockwise
from megattn.bench.jobs import MeasurementError
from megattn.bench.workloads import WORKLOADS
from megattn.cli import main
from megattn.common import subprocesses
from megattn.doctor import features, report
from megattn.doctor.report import anonymous


def test_the_report_has_every_feature_every_row_and_a_training_run_and_nothing_private(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["doctor", "--full", "--device", "cpu"]) == 0
    (path,) = tmp_path.iterdir()
    text = path.read_text()
    assert re.findall(r"^- ok: (.*): (?:out|\d|loss)", text, re.M) == [*features.FEATURES, *WORKLOADS, "tiny"]
    assert "says nothing of a chip" in text and text.endswith("Checks that failed: 0\n")
    assert not re.search(rf"\b{re.escape(socket.gethostname())}\b|[ (]/\w", text)
    assert path.name in capsys.readouterr().out


def test_the_checks_of_xla_run_on_virtual_devices():
    pytest.importorskip("torch_xla")
    checks = "megattn.doctor"
    results = dict(subprocesses.run_each(f"{checks}.features:check_strategy", ["ring"], "xla", "auto"))
    results |= subprocesses.run_each(f"{checks}.timings:time_row", ["documents"], "xla", "auto", True)
    assert [each["passed"] for each in results.values()] == [True, True], results


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("dropout", {"dropout": 0.1}),
        ("heads of 256", {"softcap": None}),
        ("a layout of blocks", {"mask": None}),
        ("decoding at each row's own position", {"mask": None}),
        ("lse and row maxima", {"scale": 0.1251}),
    ],
)
def test_a_back_end_that_gets_a_feature_wrong_fails_its_check(name, fault, monkeypatch):
    right = Blockwise.attend
    monkeypatch.setattr(Blockwise, "attend", lambda self, call: right(self, with_fault(call, fault)))
    if name == "dropout":
        with pytest.raises(ArithmeticError, match=r"a dropout of 0\.25 dropped 0\.(09|10)"):
            features.check_feature(name, "cpu", "blockwise")
    else:
        assert not features.check_feature(name, "cpu", "blockwise")["passed"]


def with_fault(call, fault):
    return type(call)(call.settings._replace(**fault), call.operands)


def test_a_check_that_aborts_or_hangs_costs_no_other(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text("def check(code):\n    exec(code)\n    return {'passed': True}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(subprocesses, "_SECONDS", 1)
    codes = ["print('noise')", "import os; print('Fatal', flush=True); os._exit(134)", "while True: pass", "1 / 0", "0"]
    assert [result.get("error") for _, result in subprocesses.run_each("faulty:check", codes)] == [
        None,
        "its process ended with code 134: noise Fatal",
        "it did not end within 1 seconds",
        "ZeroDivisionError: division by zero",
        None,
    ]


def test_on_a_chip_the_rows_are_whole_and_stand_beside_their_estimates(tmp_path, monkeypatch):
    asked = {}

    def run_each(function, names, *arguments, environment=None):
        asked[function.partition(":")[2]] = (names, *arguments)
        assert (environment == {"MEGATTN_SELF_CHECK": "0"}) != function.endswith(
            ("describe", "config", "time_training")
        )
        machine = {"kind": "xla", "chip": "v6e", "count": 4, "small": False, "features": ["a"], "strategies": ["b"]}
        result = machine | {"configs": ["c"], "passed": True, "rows": {}, "detail": "3.000 ms", "ms": 3.0}
        crash = {"passed": False, "error": "no answer from 10.130.0.7"}
        return [(name, crash if name == "b" else dict(result)) for name in names]

    def estimate(work, chip):
        if work.window:
            raise MeasurementError("no room in /home/somebody/tmp")
        return SimpleNamespace(ms={"v6e": 2.0}[chip])

    monkeypatch.setattr(report, "run_each", run_each)
    monkeypatch.setattr(report.jobs, "estimate", estimate)
    assert main(["doctor", "--full", "--report", str(path := tmp_path / "new/report.md")]) == 1
    assert asked["time_row"][1:] == ("xla", "auto", False) and asked["time_training"] == (["small"], "xla", "auto", 4)
    assert "ok: causal: 3.000 ms; the estimate is 2.000 ms, so it took 1.50 times that" in path.read_text()
    assert "window: 3.000 ms; there is no estimate: no room in (hidden)\n" in path.read_text()
    assert re.search(r"ok: small: 3.000 ms; the estimate is \d\d\.\d+ ms, so it took 0\.\d+ times", path.read_text())
    assert asked["check_config"] == (["c"], "xla") and "ok: c: " in path.read_text()
    assert "FAILED: b: no answer from (hidden)\n" in path.read_text()


def test_the_command_itself_leaves_the_chip_to_its_checks():
    code = "import sys, megattn.cli.doctor, megattn.doctor.report; print({'torch', 'jax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_bad_options_are_refused_before_anything_is_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["doctor", "--report", "x.md"]) == main(["doctor", "--full", "--report", "."]) == 1
    assert main(["doctor", "--full", "--device", "tpu"]) == 1
    errors = capsys.readouterr().err
    assert "needs --full" in errors and "is a folder" in errors and "the devices here are" in errors
    assert not os.listdir()


@pytest.mark.parametrize(
    "private",
    [
        "10.130.0.7",
        "fe80::1ff:fe23:4567",
        "2001:db8:1:2:3:4:5:6",
        "t1v-n-5f3a-w-0",
        "node7.us-east5-b.c.acme.internal",
        "node7:8471",
        "gs://acme-bucket/run",
        "/home/somebody/run/x.py",
        str(Path.home() / "x"),
        "somebody@acme.example",
        "hf_abcdefghijklmnopqrstuv",
        "Bearer abc.def",
        "worker-b",
        "open sesame",
        socket.gethostname(),
    ],
)
def test_an_error_loses_what_is_private(private, monkeypatch):
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "worker-a,worker-b")
    monkeypatch.setenv("WANDB_API_KEY", "open sesame")
    assert anonymous(f"failed at {private} today") == "failed at (hidden) today"


def test_an_error_keeps_what_a_bug_report_needs():
    text = "ValueError: xla::Status in tpu.matmul, bf16[2,4,512,128] needs 33.5M/32.0M of vmem (shape.cc:1042)"
    assert anonymous(text) == text
