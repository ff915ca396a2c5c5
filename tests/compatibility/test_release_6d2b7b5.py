"""What 6d2b7b5 offered still works: its modules under their old paths, and the objects that it pickled."""

import importlib
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from stored_samples import HIDDEN, SAMPLES, TOKENS, one_rank

import megattn

STORED = Path(__file__).with_name("6d2b7b5")
MODULES = {name: names for name, *names in map(str.split, (STORED / "modules.txt").read_text().splitlines())}


@pytest.mark.parametrize("module", MODULES)
def test_a_module_has_all_its_names_under_its_old_path(module):
    found = importlib.import_module(module)
    assert not [name for name in MODULES[module] if not hasattr(found, name)]


def test_an_old_path_works_as_the_first_import_of_a_program():
    program = """
from megattn.tiling import Tiles
from megattn.masks._bands import Window
import megattn.config, megattn.check.slices
assert megattn.config.AttentionConfig is megattn.AttentionConfig and Tiles is megattn.Tiles
assert Window(1, 0) == megattn.masks.window(1) and megattn.check.slices.find_slice("v6e:2x2").chips == 4
assert megattn.schedule.cache_info is megattn.cache_info
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def load(name):
    return torch.load(STORED / f"{name}.pt", weights_only=False)


def check_sample(name):
    """The object is also saved again by this release, since that is what a user's next step would do.

    The stored results are float32 from another processor, so they are held to the usual float32 tolerance.
    """
    sample, again, want = load(name), io.BytesIO(), np.load(STORED / "results.npz")[name]
    torch.save(sample, again)
    for each in (sample, torch.load(io.BytesIO(again.getvalue()), weights_only=False)):
        oracle.assert_close({name: SAMPLES[name][1](each)}, {name: torch.from_numpy(want).double()}, torch.float32)


@pytest.mark.parametrize("name", [name for name in SAMPLES if not name.endswith("mesh")])
def test_a_pickle_gives_the_result_that_it_gave_then(name):
    check_sample(name)


def test_a_pickled_layer_on_a_device_mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with one_rank():
        check_sample("layer_on_a_device_mesh")


def test_a_pickled_layer_on_an_xla_mesh(spmd):
    spmd(check_sample, "layer_on_an_xla_mesh")


@pytest.mark.parametrize(("name", "inputs"), [("swapped_llama", TOKENS), ("swapped_own_models", HIDDEN)])
def test_a_pickled_swap_can_be_reported_and_undone(name, inputs):
    model = load(name)
    assert any("mask" in layer.overrides for layer in megattn.swap.report(model).layers)
    before = model(inputs)[0]
    assert not torch.allclose(megattn.swap.restore(model)(inputs)[0], before, atol=1e-3)
    assert not [key for module in model.modules() for key in vars(module) if "megattn" in key or key == "forward"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_program_can_still_save_and_load_through_the_storage_layer(tmp_path):
    import fsspec
    from torch.distributed import checkpoint as dcp

    from megattn.training.checkpoints.storage import Folder, Reader, Writer, read_index

    folder, tensors = Folder(fsspec.filesystem("file"), f"{tmp_path}/step-00000003"), {"a": torch.randn(3, 5).T}
    dcp.save(tensors, storage_writer=Writer(folder, 0, {"step": 3, "rows": 6, "run": {}}))
    loaded = {"a": torch.zeros(5, 3)}
    dcp.load(loaded, storage_reader=Reader(folder, read_index(folder)))
    assert loaded["a"].equal(tensors["a"])
