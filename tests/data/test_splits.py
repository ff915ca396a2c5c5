"""A data set's splits are those that the datasets library finds."""

import shutil
from pathlib import Path

import pytest
from chats import load, stored_texts, write_lines

from megattn.common.errors import InputError

CARD = """---
configs:
- config_name: en
  default: true
  data_files: [{split: train, path: "en/a*"}, {split: validation, path: en/b.jsonl}, {split: test, path: [en/c.jsonl]}]
- config_name: de
  data_dir: de
---
Please cite us."""
LAYOUTS = {
    "shards": [f"data/{split}-00000-of-00001.jsonl" for split in ("train", "validation", "test", "extra")],
    "names": ["my_train.jsonl", "train2.jsonl", "dev.jsonl", "test-a.jsonl", "contest.jsonl"],
    "folders": ["training/a.jsonl", "training/deep/b.jsonl", "val/a.jsonl", "eval/a.jsonl"],
    "none": ["latest.jsonl", "restraint/a.jsonl"],
    "card": ["en/a1.jsonl", "en/a2.jsonl", "en/b.jsonl", "en/c.jsonl", "de/train.jsonl", "de/test.jsonl"],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def publish(layout, root="set"):
    for name in LAYOUTS[layout]:
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        write_lines(Path(root, name), [{"text": name}])
    Path(root, "README.md").write_text(CARD if layout == "card" else "Please cite us.")


@pytest.mark.parametrize(("layout", "subset"), [*((name, None) for name in LAYOUTS), ("card", "de")])
def test_each_split_has_the_files_that_datasets_gives_it(layout, subset, tmp_path):
    import datasets

    publish(layout)
    splits = datasets.load_dataset_builder(str(tmp_path / "set"), subset, cache_dir="hf").config.data_files
    want = {str(name): sorted(path.partition("/set/")[2] for path in paths) for name, paths in splits.items()}
    keys = ["data.path=set", f"data.subset={subset or 'null'}"]
    data = load(*keys)
    assert (stored_texts(data.rows), stored_texts(data.held_out)) == (want["train"], want.get("validation", []))
    for name in want.keys() - {"train"}:
        assert stored_texts(load(*keys, f"data.split={name}").rows) == want[name]
    assert len(data.ledger.read) + len(data.ledger.left_out) == len(LAYOUTS[layout]) + 1


def test_a_validation_split_takes_the_place_of_the_fraction():
    publish("names")
    data = load("data.path=set", "data.validation_fraction=0.5")
    assert (len(stored_texts(data.rows)), stored_texts(data.held_out)) == (2, ["dev.jsonl"])


@pytest.mark.parametrize(
    ("key", "words"), [("data.split=tset", "no such split.*test"), ("data.subset=fr", "subset is fr")]
)
def test_an_unknown_split_or_subset_is_refused(key, words):
    publish("card")
    with pytest.raises(InputError, match=words):
        load("data.path=set", key)


def test_a_name_on_the_hub_fetches_only_the_splits_that_are_used(monkeypatch):
    import huggingface_hub
    from huggingface_hub.utils import filter_repo_objects

    publish("shards", "server")
    names = ["README.md", *LAYOUTS["shards"]]

    def download(name, repo_type, allow_patterns):
        assert (name, repo_type) == ("org/corpus", "dataset")
        Path("snapshot/data").mkdir(parents=True, exist_ok=True)
        for each in filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(Path("server", each), Path("snapshot", each))
        return "snapshot"

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: names)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    data = load("data.path=org/corpus")
    assert [stored_texts(data.rows), stored_texts(data.held_out)] == [[name] for name in names[1:3]]
    assert len(list(Path("snapshot/data").iterdir())) == 2
