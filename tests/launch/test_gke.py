"""The container file and the JobSet, against their schemas and against the trainer that they start."""

import json
import math
import shlex
import shutil
import signal
import string
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import yaml
from dockerfile_parse import DockerfileParser
from kubeflow_trainer_api.models import JobsetV1alpha2JobSet

from megattn.cli import main
from megattn.training.run_config import load_config

ROOT = Path(__file__).parents[2]
TEXT = string.Template((ROOT / "scripts/gke/jobset.yaml").read_text()).substitute(IMAGE="image", BUCKET="bucket")
JOBSET = yaml.safe_load(TEXT)
(SLICES,) = JOBSET["spec"]["replicatedJobs"]
JOB = SLICES["template"]["spec"]
POD = JOB["template"]["spec"]
(TRAINER,) = POD["containers"]


def fits_schema(manifest):
    """The models are generated from Kubernetes' and JobSet's OpenAPI schemas, and drop the keys that those lack."""
    return JobsetV1alpha2JobSet.from_dict(manifest).to_dict() == manifest


def test_the_jobset_fits_its_schema_and_one_with_a_wrong_key_does_not():
    assert fits_schema(JOBSET)
    assert not fits_schema(yaml.safe_load(TEXT.replace("hostNetwork", "hostnetwork")))


def test_the_jobset_asks_for_the_chips_that_its_config_needs():
    command, name, *overrides = TRAINER["args"]
    config = load_config(name, overrides)
    chips = math.prod(map(int, POD["nodeSelector"]["cloud.google.com/gke-tpu-topology"].split("x")))
    assert command == "train" and SLICES["replicas"] == config.mesh.slices
    assert JOB["parallelism"] == JOB["completions"] == chips // int(TRAINER["resources"]["limits"]["google.com/tpu"])
    assert config.on_devices(chips * SLICES["replicas"], "chips").train.checkpoint_dir.startswith("gs://bucket/")


def test_the_jobsets_run_trains_on_the_texts_that_the_manual_puts_in_the_bucket(tmp_path, monkeypatch):
    """The bucket is in memory, the tokenizer is a small one under the same name, and the model is shrunk."""
    from published_models import write_tokenizer

    monkeypatch.chdir(tmp_path)
    bucket = f"memory://{tmp_path.name}"
    arguments = [word.replace("gs://bucket", bucket) for word in TRAINER["args"]]
    write_tokenizer(load_config(arguments[1], arguments[2:]).data.tokenizer)
    with fsspec.open(f"{bucket}/data/texts.jsonl", "w") as file:
        file.writelines(json.dumps({"text": f"{n} squared is {n * n}."}) + "\n" for n in range(2000))
    small = "device=cpu mesh.fsdp=1 model.scan_layers=false model.num_layers=1 model.vocab_size=384 data.seq_length=32"
    small += " model.ffn_hidden_size=32 model.attention.hidden_size=64 train.batch_size=2 train.steps=1"
    assert main([*arguments, *small.split(), "train.eval_batches=1"]) == 0
    assert fsspec.filesystem("memory").glob(f"{bucket}/llama3_8b/step-*/index.json")


def test_a_preemption_restarts_every_host_and_does_not_count_as_a_failure():
    (rule,) = JOBSET["spec"]["failurePolicy"]["rules"]
    assert (rule["action"], rule["onJobFailureReasons"]) == ("RestartJobSetAndIgnoreMaxRestarts", ["PodFailurePolicy"])
    on_disruption, on_code = JOB["podFailurePolicy"]["rules"]
    assert on_disruption["action"] == on_code["action"] == "FailJob"
    assert on_code["onExitCodes"] == {
        "containerName": TRAINER["name"],
        "operator": "In",
        "values": [128 + signal.SIGTERM],
    }
    assert POD["restartPolicy"] == "Never" and JOB["backoffLimit"] == 0


@pytest.fixture
def instructions():
    with open(ROOT / "scripts/gke/Dockerfile", "rb") as file:
        return [(each["instruction"], each["value"]) for each in DockerfileParser(fileobj=file).structure]


def test_the_files_that_the_container_copies_install_a_command_that_has_its_configs(instructions, tmp_path):
    """No container is built. Its COPY lines are replayed, and its install without the dependencies."""
    let_in = (ROOT / "scripts/gke/Dockerfile.dockerignore").read_text().split()
    for *sources, target in (value.split() for instruction, value in instructions if instruction == "COPY"):
        for source in sources:
            assert f"!{source}" in let_in
            (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, tmp_path / target)
    (install,) = (shlex.split(value) for _, value in instructions if value.startswith("pip install"))
    (package,) = (word for word in install if word.startswith("."))
    assert {"tpu", "hf", "wandb"} <= set(package.strip(".[]").split(","))
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", "site", package]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "does not provide the extra" not in done.stderr, done.stderr
    assert (tmp_path / "site/bin" / json.loads(dict(instructions)["ENTRYPOINT"])[-1]).exists()
    assert (tmp_path / f"site/megattn/_configs/{TRAINER['args'][1]}.yaml").exists()
