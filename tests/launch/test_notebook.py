"""The notebook for free TPUs. Its cells run here on the CPU, with this environment in place of a new one."""

import ast
import json
import sys
from pathlib import Path

import pytest

from megattn.training.run_config import load_config

ROOT = Path(__file__).parents[2]
CELLS = json.loads((ROOT / "scripts/free_tpu.ipynb").read_text())["cells"]
SOURCE, INSTALL, DOCTOR, TRAIN = ("".join(cell["source"]) for cell in CELLS if cell["cell_type"] == "code")


def test_the_cells_test_the_machine_and_train_and_leave_the_notebooks_own_packages_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MEGATTN_VENV", sys.prefix)
    monkeypatch.setenv("MPLBACKEND", "module://absent_inline.backend")  # as in a notebook
    variables = {}
    exec(SOURCE, variables)
    with pytest.raises(ValueError, match="set SOURCE"):
        exec(INSTALL, variables)
    variables["SOURCE"] = str(ROOT)
    for cell in (INSTALL, DOCTOR, TRAIN):
        exec(cell, variables)
    assert "has no TPU" in capsys.readouterr().out and variables["failed"] == 0
    assert Path("megattn-report.md").read_text().endswith("Checks that failed: 0\n")
    losses = [json.loads(line)["loss"] for line in Path("megattn-run/metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < 0.8 * losses[0] and Path("megattn-run/loss.png").exists()
    imported = {node.names[0].name for node in ast.walk(ast.parse(INSTALL)) if isinstance(node, ast.Import)}
    assert imported <= sys.stdlib_module_names and "pip" not in INSTALL


@pytest.mark.parametrize("chips", [1, 8])
def test_its_run_on_a_tpu_suits_colabs_chip_and_kaggles_eight(chips):
    commands = []
    exec(TRAIN, {"has_tpu": True, "megattn": "megattn", "run": lambda *command: commands.append(command) or 0})
    ((_, _, name, *overrides),) = commands
    config = load_config(name, overrides).on_devices(chips, "chips")
    assert config.mesh.size == chips and config.data.tokenizer == "bytes" and config.train.precision == "bfloat16"
