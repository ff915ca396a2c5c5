"""torch_xla's code for several hosts, in two processes that meet through its own rendezvous."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from runs import FIXED, VARIED, assert_same_metrics, column, saved

pytest.importorskip("torch_xla")
RUN = [VARIED, "data.validation_fraction=0", "model.num_layers=1", "model.init_std=0.1", "train.batch_size=4"]
RUN += ["train.schedule=constant", "train.checkpoint_every=1", "model.attention.backend=reference"]


def on_two_hosts(*overrides):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    environment = os.environ | {"MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "TPU_WORKER_HOSTNAMES": "localhost"}
    hosts = []
    try:
        for index in "01":
            command = [sys.executable, Path(__file__).with_name("hosts_probe.py"), index, *FIXED, *RUN, *overrides]
            with open(f"log-{index}", "w") as log:
                own = environment | {"MEGATTN_CACHE": f"cache-{index}"}
                hosts.append(subprocess.Popen(command, env=own, stdout=log, stderr=log))
        for index, host in enumerate(hosts):
            assert host.wait(600) == 0, Path(f"log-{index}").read_text()[-4000:]
    finally:
        for host in hosts:
            host.kill()


def test_two_slices_of_one_host_meet_and_resume_a_run_of_the_cpu_and_hand_it_back(run, tmp_path):
    assert run(*RUN, "train.steps=5", "output_dir=one") == 0
    assert run(*RUN, "train.steps=1") == 0
    on_two_hosts("device=xla", "mesh.slices=2", "mesh.fsdp=2", "train.steps=4", "train.profile_steps=[3,3]")
    assert saved(tmp_path / "out") == [3, 4]
    sizes = [shard.stat().st_size for shard in (tmp_path / "out/checkpoints/step-00000003").glob("shard-*")]
    assert len(sizes) == 2 and min(sizes) > 0.3 * sum(sizes)
    assert list((tmp_path / "out/profile/from-step-3").rglob("*.xplane.pb"))
    assert not list(tmp_path.glob("cache-*/compiled"))  # torch_xla could not load those programs on a TPU
    assert run(*RUN, "train.steps=5") == 0
    assert column(tmp_path / "out", "step") == [1, 2, 3, 4, 5]
    assert_same_metrics(tmp_path / "out", tmp_path / "one", rel=1e-4)
