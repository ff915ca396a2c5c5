"""scripts/pod.sh against a stand-in for gcloud, whose hosts are local folders, and a stand-in for the trainer."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("flock"), reason="needs flock, as on a TPU host")

STAND_INS = {
    "bin/gcloud": """
        case "$*" in
        "compute tpus tpu-vm ssh $5 --worker=all --command "*)
          for host in "$HOSTS/$5"/*; do (cd "$host" && bash -c "$8") || exit; done ;;
        "compute tpus tpu-vm scp --worker=all "*) for host in "$HOSTS/${7%:*}"/*; do cp "$6" "$host/${7#*:}"; done ;;
        *) exit 9 ;;
        esac""",
    "clone/scripts/setup.sh": "mkdir -p .venv/bin && ln -sf $(type -P true) .venv/bin/pip",
    "clone/scripts/train.sh": """
        trap 'sleep 0.2; echo saved; exit 143' TERM
        printf '%s\\n' "$PJRT_DEVICE" "$@"
        for _ in $(seq 600); do sleep 0.1; done""",
}


def test_a_run_starts_once_on_every_host_with_its_arguments_and_stops_after_saving(tmp_path):
    for name, text in STAND_INS.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    script = shutil.copy(Path(__file__).parents[2] / "scripts/pod.sh", tmp_path / "clone/scripts")
    subprocess.run(["git", "init", "--quiet", tmp_path / "clone"], check=True)
    hosts = [tmp_path / tpu / worker for tpu in ("a", "b") for worker in ("0", "1")]
    for host in hosts:
        host.mkdir(parents=True)
    environment = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "HOSTS": str(tmp_path)}

    def pod(*arguments):
        return subprocess.run([script, "a,b", *arguments], env=environment, capture_output=True, text=True, timeout=60)

    arguments = ["my run.yaml", "output_dir=runs/${seed}", 'sample.prompt="it\'s; *"']
    assert pod("start").returncode == 2
    assert pod("start", *arguments).returncode == 0
    deadline = time.monotonic() + 30
    while pod("log").stdout.splitlines() != ["TPU", *arguments] * 4:
        assert time.monotonic() < deadline
    again = pod("start", "tiny")
    assert again.returncode == 1 and "already running" in again.stderr
    assert pod("stop").returncode == 0
    assert [(host / "megattn.log").read_text().splitlines() for host in hosts] == [["TPU", *arguments, "saved"]] * 4
    assert pod("stop").returncode == 0
