"""The manual's examples run, and its links lead somewhere."""

import contextlib
import re
import shlex
from pathlib import Path

import pytest

import megattn
from megattn.cli import _COMMANDS
from megattn.training.run_config import load_config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def run_examples(name, folder, count=None):
    """A page's examples share their variables, as in a notebook."""
    examples, variables = blocks(ROOT / name, "python")[:count], {}
    assert examples
    with contextlib.chdir(folder):
        for example in examples:
            exec(compile(example, name, "exec"), variables)
    return variables


@pytest.mark.parametrize("name", ["README.md", "docs/api.md", "docs/layer.md", "docs/prefixes.md"])
def test_examples_give_finite_results(name, tmp_path):
    variables = run_examples(name, tmp_path)
    assert abs(variables["out"]).max() < 100
    if "api" in name:
        assert variables["table"].grad.isfinite().all() and (tmp_path / "streaming.png").stat().st_size > 1000


def test_the_changelog_begins_with_this_version():
    assert re.search(r"^## (.*)", (ROOT / "docs/changelog.md").read_text(), re.M)[1] == megattn.__version__


def test_the_example_of_the_architecture_prints_a_report(tmp_path, capsys):
    run_examples("docs/architecture.md", tmp_path, count=1)
    assert "megattn_backward" in capsys.readouterr().out


def test_the_first_example_of_swapping_prints_a_report(tmp_path, capsys):
    """The others are fragments, around a model of the reader's."""
    run_examples("docs/swapping.md", tmp_path, count=1)
    assert "window(255, 0)" in capsys.readouterr().out


def test_the_example_of_checkpoints_reads_the_stored_one(tmp_path):
    read = run_examples("docs/training.md", tmp_path)["read_tensor"]
    folder = ROOT / "tests/compatibility/format_1/checkpoints/step-00000002"
    name = re.search(r'"tensors": ?\{"(.*?)"', (folder / "index.json").read_text())[1]
    assert abs(read(folder, name)).max() < 100


def run_on_a_mesh(folder):
    return tuple(run_examples("docs/parallelism.md", folder)["out"].cpu().shape)


def test_the_examples_of_parallelism_run_on_a_mesh(spmd, tmp_path):
    assert spmd(run_on_a_mesh, tmp_path) == (2, 4, 512, 32)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_exist_and_their_configs_load(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["megattn"]:
            assert words[1] in _COMMANDS
            if words[1] in ("train", "check", "plot", "tune") and words[2].isidentifier():
                load_config(words[2], [word for word in words[3:] if "=" in word and not word.startswith("-")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    text = re.sub(r"```.*?```|`.*?`", "x", page.read_text(), flags=re.S)
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert heading in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]
