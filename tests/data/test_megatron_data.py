import os
import resource
import struct

import numpy as np
import pytest
from runs import SENTENCE, column, write_megatron

from megattn.common.errors import InputError
from megattn.data.load import load_data
from megattn.training.run_config import load_config


def documents_in(path):
    settings = ["tokenizer=null", "separator=0", "validation_fraction=0", f"path={path}"]
    config = load_config("tiny", [*(f"data.{x}" for x in settings), "model.vocab_size=70001", "sample.tokens=0"])
    _, (targets,), (ids,), _ = load_data(config).rows.batch(0, 1)
    return sorted(targets[ids == number].tolist() for number in range(ids.max() + 1))


def test_files_are_named_by_prefix_suffix_list_or_folder(tmp_path):
    write_megatron(tmp_path / "a.v1", [[[1, 2], [3, 0]], [], [[4, 0]]])
    write_megatron(tmp_path / "b", [[[70_000, 5, 0]]], np.int32)
    first = [[1, 2, 3, 0], [4, 0]]
    assert documents_in(tmp_path / "a.v1") == documents_in(tmp_path / "a.v1.bin") == first
    assert documents_in(f"[{tmp_path}/a.v1.bin,{tmp_path}/a.v1.idx]") == first
    assert documents_in(f"[{tmp_path}/a.v1,{tmp_path}/b]") == documents_in(tmp_path) == [*first, [70_000, 5, 0]]


def test_a_run_on_tokens_equals_the_run_on_their_text(run, tmp_path):
    write_megatron(tmp_path / "tokens", [[[*SENTENCE.encode(), 256]]] * 100)
    assert run("output_dir=text") == run("data.path=tokens") == 0
    assert column(tmp_path / "out", "loss") == column(tmp_path / "text", "loss")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("a.idx", lambda data: data[:-1], "a.idx is truncated, with 81 of 82 bytes"),
        ("a.idx", lambda data: data[:12], "a.idx is truncated"),
        ("a.idx", lambda data: b"", "a.idx is truncated"),
        ("a.idx", lambda data: b"TNTIDX" + data[6:], "a.idx is no Megatron index"),
        ("a.idx", lambda data: data[:17] + b"\7" + data[18:], "dtype code 7"),
        ("a.idx", lambda data: data[:34] + b"\7" + data[35:], "a.idx is damaged"),
        ("a.idx", None, "a.idx is missing"),
        ("a.bin", lambda data: data[:-4], "a.bin has 16 bytes, but a.idx describes 20"),
        ("a.bin", lambda data: data[:12] + struct.pack("<i", 70_001) + data[16:], "a.bin: token 3 is 70001, outside"),
    ],
)
def test_a_bad_file_is_named(name, change, message, tmp_path):
    write_megatron(tmp_path / "a", [[[1, 2, 0]], [[3, 0]]], np.int32)
    path = tmp_path / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(InputError, match=message):
        documents_in(tmp_path / "a")


def test_a_folder_may_hold_more_files_than_a_process_may_open(tmp_path):
    for number in range(250):
        write_megatron(tmp_path / f"part{number}", [[[number + 1]]])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 200, limits[1]))
    try:
        assert documents_in(tmp_path) == [[number + 1] for number in range(250)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
