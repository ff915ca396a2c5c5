"""`megattn eval` and `megattn generate` repeat what the run itself measured and sampled."""

import re
import shutil
from pathlib import Path

import pytest
from runs import VARIED, column, contents

from megattn.cli import main

pytestmark = pytest.mark.usefixtures("no_chart")


def printed_loss(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *arguments, "device=cpu"]) == 0
    output = capsys.readouterr()
    return float(re.fullmatch(r"Validation loss (.*)\n", output.out)[1]), output.err


def test_eval_gives_the_runs_own_validation_losses_and_changes_nothing(run, tmp_path, capsys):
    assert run(VARIED, "train.checkpoint_every=2", "train.eval_every=2") == 0
    before, (_, second, third) = contents(tmp_path / "out"), column(tmp_path / "out", "val_loss")
    assert printed_loss(capsys, "out/checkpoints/step-00000002")[0] == pytest.approx(second, abs=1e-6)
    loss, remarks = printed_loss(capsys, "out")
    assert loss == pytest.approx(third, abs=1e-6) and "step-00000003\n" in remarks and "may have" not in remarks
    loss, remarks = printed_loss(capsys, "out", "data.validation_fraction=0.3")
    assert loss != pytest.approx(third, abs=1e-4) and "may have trained on some of it" in remarks
    for override, message in (("data.validation_fraction=0", "no tokens are held out"), ("model.num_layers=1", "fit")):
        assert main(["eval", "out", override]) == 1
        assert message in capsys.readouterr().err
    assert contents(tmp_path / "out") == before


def test_both_commands_work_on_a_published_model_and_after_it_is_gone(tune, tmp_path, capsys):
    assert tune("train.lr=1e-30", "sample.prompt='a: b'", "sample.tokens=6") == 0
    want = column(tmp_path / "out", "val_loss")[-1]
    same = [VARIED, "data.seq_length=48", "train.batch_size=2", "train.eval_batches=1"]
    assert printed_loss(capsys, "base", *same)[0] == pytest.approx(want, abs=1e-5)
    shutil.rmtree("base")
    assert printed_loss(capsys, "out")[0] == pytest.approx(want, abs=1e-6)
    assert main(["generate", "out", "--prompt", "a: b", "device=cpu"]) == 0
    assert capsys.readouterr().out == Path("out/sample.txt").read_bytes().decode() + "\n"
    assert main(["generate", "out", "--prompt", "other", "sample.tokens=2"]) == 0
    assert capsys.readouterr().out.startswith("other")


def test_generate_needs_a_tokenizer(capsys):
    assert main(["generate", str(Path(__file__).parents[1] / "compatibility/format_1" / "checkpoints")]) == 1
    assert "names no tokenizer: set data.tokenizer" in capsys.readouterr().err
