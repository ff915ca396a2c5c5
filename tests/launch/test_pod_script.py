"""scripts/pod.sh against a stand-in for gcloud, whose hosts are local folders, and a stand-in for the trainer."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not shutil.which("flock"), reason="needs flock, as on a TPU host")

# A file in a host's home folder chooses how its set-up or its trainer behaves.
TRAINER = """
    trap 'sleep 0.2; echo saved; exit 143' TERM
    if [ -e ~/deaf ]; then trap '' TERM; sleep 60 & fi
    printf '%s\\n' "$0 $PJRT_DEVICE ${PYTHON:-} ${TPU_WORKER_HOSTNAMES:-} ${TORCH_TPU_TOPOLOGY:-}" "$@"
    if [ -e ~/dying ]; then sleep 1; echo 'megattn train: data.path does not exist'; exit 1; fi
    if [ -e ~/first ]; then printf '\\r 1/200 [00:09, 5 tokens/s]\\n'; fi
    if [ -e ../../../brief ]; then exit; fi
    for _ in $(seq 600); do sleep 0.1; done"""
STAND_INS = {
    "bin/gcloud": f'exec "{sys.executable}" -S "{ROOT}/tests/support/gcloud.py" "$@"',
    "host-bin/hostname": 'echo "$(basename "$(dirname ~)")$(basename ~)"',
    "clone/scripts/setup.sh": """
        if [ -e ~/full ]; then echo 'No space left on device' >&2; exit 1; fi
        echo "${PYTHON:-}" >~/python
        venv=$PWD/.venv && mkdir -p .venv/bin && ln -sf "$(type -P true)" .venv/bin/python""",
    "clone/scripts/train.sh": TRAINER,
    "clone/scripts/train_torch_tpu.sh": TRAINER,
}


class Pod:
    def __init__(self, folder):
        for name, text in STAND_INS.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
            (folder / name).chmod(0o755)
        for script in ROOT.glob("scripts/pod*.sh"):
            shutil.copy(script, folder / "clone/scripts")
        subprocess.run(["git", "init", "--quiet", folder / "clone"], check=True)
        self.folder, self.hosts = folder, {tpu + worker: folder / tpu / worker for tpu in "ab" for worker in "01"}
        for home in self.hosts.values():
            home.mkdir(parents=True)
        self.mark("a1", "first")

    def __call__(self, *arguments, tpus="a,b", **settings):
        environment = {"PATH": f"{self.folder}/bin:{os.environ['PATH']}", "HOSTS": str(self.folder)}
        environment |= {"CLOUDSDK_COMPUTE_ZONE": "somewhere"} | settings
        command = [self.folder / "clone/scripts/pod.sh", tpus, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)

    def mark(self, host, behaviour):
        (self.hosts[host] / behaviour).touch()

    def log(self, host):
        return (self.hosts[host] / "megattn.log").read_text().splitlines()

    def status(self):
        return dict(line.split(": ", 1) for line in self("status").stdout.splitlines())


@pytest.fixture
def pod(tmp_path):
    made = Pod(tmp_path)
    yield made
    made("stop", "0")


def test_a_run_starts_once_on_every_host_with_its_arguments_and_stops_after_saving(pod):
    pod.mark("b0", "flaky")
    arguments = ["my run.yaml", "output_dir=runs/${seed}", 'sample.prompt="it\'s; *"', "--"]
    assert pod("start").returncode == 2
    assert set(pod.status().values()) == {"no run has been started"}
    started = pod("start", *arguments, PYTHON="python3.12")
    assert started.returncode == 0 and "a1: training" in started.stdout
    assert "b1: my run.yaml" in pod("log").stdout.splitlines()
    again = pod("start", "tiny")
    assert again.returncode == 1 and "a0: megattn is already running" in again.stderr

    assert pod("stop").returncode == 0
    for host in ("a0", "b0", "b1"):
        assert pod.log(host) == ["scripts/train.sh TPU python3.12  ", *arguments, "saved"]
        assert (pod.hosts[host] / "python").read_text() == "python3.12\n"
    assert set(pod.status().values()) == {"stopped"}
    assert pod("stop").returncode == 0


def test_a_host_whose_trainer_dies_is_named_with_its_log_and_the_others_let_go_of_their_chips(pod):
    assert pod("start", "tiny").returncode == pod("stop").returncode == 0  # Its progress stays in the logs.
    (pod.hosts["a1"] / "first").unlink()
    pod.mark("b1", "dying")
    started = pod("start", "tiny")
    assert started.returncode == 1
    assert "b1: died with exit code 1" in started.stderr and "b1: megattn train: data.path" in started.stderr
    assert [pod.status()[host] for host in ("a0", "a1", "b0")] == ["stopped"] * 3
    assert pod("status").returncode == 1


def test_a_run_that_ends_at_once_has_not_died(pod):
    (pod.folder / "brief").touch()
    assert pod("start", "tiny").returncode == 0
    assert set(pod.status().values()) == {"finished"}


def test_stop_kills_a_trainer_that_does_not_end_and_lets_the_others_save(pod):
    pod.mark("a0", "deaf")
    assert pod("start", "tiny").returncode == 0
    assert "not soon" in pod("stop", "soon").stderr
    stopped = pod("stop", "2")
    assert stopped.returncode == 1 and "a0: the trainer had not ended after 2 s, and was killed" in stopped.stderr
    assert ["saved" in pod.log(host) for host in ("a0", "b1")] == [False, True]
    assert pod("start", "tiny").returncode == 0


def test_stop_reaches_the_second_slice_when_a_host_of_the_first_is_gone(pod):
    assert pod("start", "tiny").returncode == 0
    pod.mark("a0", "gone")
    assert pod("stop").returncode == 255
    (pod.hosts["a0"] / "gone").unlink()
    assert [pod.log(host)[-1] for host in ("a1", "b0", "b1")] == ["saved"] * 3


def test_stop_ends_a_run_that_6d2b7b5_started(pod):
    home = pod.hosts["a0"]
    with subprocess.Popen(["flock", "--no-fork", "megattn.lock", "sleep", "60"], cwd=home) as trainer:
        (home / "megattn.pid").write_text(f"{trainer.pid}\n")
        while "starting" not in pod.status()["a0"]:
            time.sleep(0.05)
        assert pod("stop").returncode == 0 and trainer.wait(5) == -15


def test_nothing_starts_unless_every_host_is_ready(pod):
    assert "[zone]" in pod("start", "tiny", CLOUDSDK_COMPUTE_ZONE="").stderr
    assert "'c' was not found" in pod("start", "tiny", tpus="a,c").stderr
    assert "one slice" in pod("start", "tiny", MEGATTN_STACK="torch-tpu").stderr
    pod.mark("b0", "full")
    started = pod("start", "tiny")
    assert started.returncode == 1 and "b0: No space left on device" in started.stderr
    (pod.folder / "b/state").write_text("PREEMPTED")
    assert "b is PREEMPTED" in pod("start", "tiny").stderr
    assert not list(pod.folder.glob("?/?/megattn.log"))


def test_torch_tpu_is_told_the_hosts_and_the_shape_of_its_slice(pod):
    assert pod("start", "tiny", tpus="a", MEGATTN_STACK="torch-tpu").returncode == 0
    assert pod.log("a1")[0] == "scripts/train_torch_tpu.sh TPU  192.0.2.0,192.0.2.1 2,4,1"


def test_a_module_that_left_the_checkout_leaves_the_hosts_and_their_runs_stay(pod):
    old, kept = (pod.hosts["a0"] / "megattn" / name for name in ("megattn/old.py", "runs/metrics.jsonl"))
    for path in (old, kept):
        path.parent.mkdir(parents=True)
        path.touch()
    assert pod("start", "tiny").returncode == 0
    assert kept.exists() and not old.exists()
