"""scripts/train_torch_tpu.sh with the real torchrun and CPU ranks. Only TorchTPU's own settings are made up."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.stacks("torch-tpu")
def test_a_ring_trains_on_each_chip_without_torch_xla_and_sigterm_saves_it(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    (tmp_path / "bin").mkdir()
    (tmp_path / "setup.sh").write_text(f"venv={tmp_path}\n")
    (tmp_path / "bin/python").write_text(f"""#!/usr/bin/env bash
        [ "$2" != torch.tpu.distributed ] || exec printf '%s\\n' WORLD_SIZE=2 'NODE_RANK="0"' 'MASTER_PORT="{port}"'
        exec "{sys.executable}" "$@"\n""")
    (tmp_path / "bin/python").chmod(0o755)
    (tmp_path / "text.txt").write_text("Some words to learn. " * 200)
    settings = "device=cpu mesh.context=2 mesh.context_strategy=ring model.num_layers=2 train.batch_size=1"
    settings += " data.path=text.txt data.validation_fraction=0 train.steps=100000 output_dir=out"
    command = [shutil.copy(ROOT / "scripts/train_torch_tpu.sh", tmp_path), "tiny", *settings.split()]
    with open(tmp_path / "log", "w") as log:
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        script = subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 300
        while not (tmp_path / "out/metrics.jsonl").exists():
            assert script.poll() is None and time.monotonic() < deadline, (tmp_path / "log").read_text()
            time.sleep(0.1)
    finally:
        script.terminate()
    assert script.wait(300) == 143
    assert "(2 ranks" in (tmp_path / "log").read_text() and list(tmp_path.glob("out/checkpoints/step-*/index.json"))
