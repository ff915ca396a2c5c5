"""Verdicts on disk: what they are kept by, and what a damaged cache or an abort does to the next start."""

import dataclasses
import os
import signal
import subprocess
import sys

import pytest
import stand_ins
import torch
import torch.nn.functional as F
from self_checks import checking, planted, restart

import megattn
from megattn import Tiles, Tiling, masks
from megattn.backends.self_check import trial, verdicts
from megattn.hardware import versions

Q, IDS = torch.randn(1, 1, 32, 16, generator=torch.Generator().manual_seed(0)), torch.zeros(1, 32, dtype=torch.int32)


@pytest.fixture
def check(tmp_path):
    with checking(tmp_path / "cache") as state:
        yield state


def start(mask=None):
    """Makes a call as a new process would."""
    restart()
    out = megattn.attention(Q, Q, Q, mask, IDS, backend="pallas")
    torch.testing.assert_close(out, F.scaled_dot_product_attention(Q, Q, Q))


def test_a_verdict_holds_for_one_chip_one_set_of_versions_and_flags_and_one_source(check, tmp_path, monkeypatch):
    def is_tried_again():
        verdicts._installation.cache_clear()
        before = len(check.trials)
        start()
        start()
        return len(check.trials) == before + 1

    assert is_tried_again() and not is_tried_again()
    with stand_ins.laid_out_for("v5e"):
        assert is_tried_again()
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_new=true")
    assert is_tried_again()
    monkeypatch.setattr(versions, "installed", lambda: {"libtpu": "0.0.99"})
    assert is_tried_again()
    (tmp_path / "pallas").mkdir()
    monkeypatch.setattr(verdicts, "_PACKAGE", tmp_path)
    for source in ("one", "two"):
        (tmp_path / "pallas/kernel.py").write_text(source)
        assert is_tried_again()
    monkeypatch.undo()
    assert not is_tried_again()


@pytest.mark.parametrize(("result", "is_kept"), [("out", True), ("compile", False)])
def test_a_wrong_result_is_remembered_and_an_error_is_tried_again(result, is_kept, check, tmp_path):
    with planted(result, "clearing"):
        start()
    start()
    assert len(check.trials) == (2 if is_kept else 3) and len(check.warnings()) == 1 + is_kept
    if is_kept:
        os.remove(check.warnings()[1].partition("(delete ")[2].partition(" to try")[0])
        start()
        assert len(check.trials) == 3 and len(check.warnings()) == 2


def test_a_users_own_mask_is_checked_at_each_start_since_its_code_may_have_changed(check):
    @dataclasses.dataclass(frozen=True)
    class Everything(masks.Mask):
        def allows(self, pairs):
            return pairs.query + pairs.key >= 0

    start(Everything())
    start(Everything())
    assert len(check.trials) == 2


@pytest.mark.parametrize("damage", [b"", b'{"format": 1, "fa', b"\xff\xfe\0", b"[]", b'{"fault": null}', b"[" * 10**5])
def test_a_damaged_file_costs_one_more_trial(damage, check, tmp_path):
    start()
    winner = verdicts.store_winner(check.trials[0], "interpreter", Tiling(Tiles(128, 128, 1)), ("clearing",))
    for path in (winner, *winner.parent.glob("verdict-*")):
        path.write_bytes(damage)
    start()
    start()
    assert len(check.trials) == 2 and check.trials[1] == check.trials[0] and not check.warnings()


def test_a_cache_that_cannot_be_written_costs_a_trial_at_each_start(check, tmp_path):
    (tmp_path / "cache").write_text("Unlike a folder's mode, this stops root too.")
    start()
    start()
    assert len(check.trials) == 2 and not check.warnings()


def test_a_stored_winner_is_checked_like_any_other_and_gives_way_to_the_default(check):
    start()
    verdicts.store_winner(check.trials[0], "interpreter", None, ("clearing",))
    start()
    assert check.trials[1].settings.without == ("clearing",) and not check.warnings()
    verdicts.store_winner(check.trials[0], "interpreter", Tiling(Tiles(128, 128, 3)), ())
    start()
    (warning,) = check.warnings()
    assert "Tiles.heads is 3" in warning and "steps down to the default configuration" in warning


STOPPED = """
import os, signal, sys, time, torch, megattn
from megattn.backends.self_check import trial

def stop(part, device):
    print("trying", flush=True)
    time.sleep(600)

trial.run = stop
signal.signal(signal.SIGINT, signal.default_int_handler)
q = torch.zeros(1, 1, 32, 16)
megattn.attention(q, q, q, None, torch.zeros(1, 32, dtype=torch.int32), backend="pallas")
"""


@pytest.mark.parametrize("number", [signal.SIGABRT, signal.SIGTERM, signal.SIGINT], ids=lambda x: x.name)
def test_only_an_abort_makes_the_next_start_skip_a_configuration(number, check, tmp_path, monkeypatch):
    with subprocess.Popen([sys.executable, "-c", STOPPED], stdout=subprocess.PIPE, cwd=tmp_path) as process:
        try:
            assert process.stdout.readline() == b"trying\n"
            with monkeypatch.context() as patch:  # A trial that is still under way is no abort.
                patch.setattr(verdicts, "_write", lambda *_, **__: None)
                start()
            assert not check.warnings()
        finally:
            process.send_signal(number)
    assert process.returncode == -number
    start()
    if number != signal.SIGABRT:
        assert check.trials[1] == check.trials[0] and not check.warnings()
        return
    (warning,) = check.warnings()
    assert "an earlier process ended while trying it" in warning and check.trials[1].settings.without
    monkeypatch.setattr(trial, "run", None)
    start()
