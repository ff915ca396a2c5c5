"""The pictures of masks, held against the masks themselves."""

import numpy as np
import pytest
import torch
from matplotlib.image import imread

import megattn
from megattn import masks
from megattn.cli import main
from megattn.masks.base import on_host
from megattn.plot import FULL, SKIPPED, survey

DOCUMENTS = np.searchsorted([200, 700, 768], np.arange(1000), side="right").astype(np.int32)
TABLE = torch.tensor(np.stack([0 * DOCUMENTS, DOCUMENTS]))


@pytest.mark.parametrize(
    ("mask", "ids"),
    [
        (masks.causal(), (DOCUMENTS, DOCUMENTS)),
        (masks.causal() & masks.from_mod(lambda b, h, i, j: TABLE[b, i] == TABLE[b, j]), None),
    ],
    ids=["segment ids", "a captured tensor"],
)
def test_tiles_are_sorted_as_their_pairs_are(mask, ids):
    found = survey(on_host(mask, 1, 0, 1000, 1000), ids, tile=256)
    visible = np.tri(1000, dtype=bool) & (DOCUMENTS[:, None] == DOCUMENTS)
    tiles = np.pad(visible, (0, 24), mode="edge").reshape(4, 256, 8, 128)
    np.testing.assert_array_equal(found.visible, visible)
    np.testing.assert_array_equal(found.tiles != SKIPPED, tiles.any((1, 3)))
    np.testing.assert_array_equal(found.tiles == FULL, tiles.all((1, 3)))


def test_the_title_gives_density_and_counts():
    ids = torch.arange(8192)[None] // 512 * 2**40
    title = megattn.plot_mask(masks.causal(), 8192, segment_ids=ids, tile=128).axes[0].get_title()
    assert title == "causal(): about 3.1% of pairs\n96 full, 64 partial and 3936 skipped tiles of 128 x 128"


def test_the_command_draws_each_kind_of_layer_on_the_users_text(tmp_path, capsys):
    (tmp_path / "text.jsonl").write_text(('{"text": "%s"}\n' % ("x" * 127)) * 100)
    arguments = ["plot", "tiny", f"data.path={tmp_path / 'text.jsonl'}", f"output_dir={tmp_path / 'out'}"]
    assert main(arguments) == 0
    first, second, _ = capsys.readouterr().out.splitlines()
    assert first.startswith("Layers 0, 2; window(63, 0)")
    assert second == "Layers 1, 3; causal(): 25.2% of pairs; 0 full, 2 partial and 2 skipped tiles of 128 x 128"
    assert len(np.unique(imread(tmp_path / "out/masks.png").reshape(-1, 4), axis=0)) > 3
    assert main([*arguments, "--head", "4"]) == 1
    assert "--head must be from 0 to 3, got 4" in capsys.readouterr().err


def test_a_tree_shows_its_siblings_as_skipped():
    ids, parents = np.repeat(range(4), 256)[None], np.array([[-1, 0, 0, 0]])
    figure = megattn.plot_mask(masks.causal(), 1024, segment_ids=ids, segment_parents=parents, tile=128)
    visible = (4 * 256 * 257 / 2 + 3 * 256 * 256) / 1024**2
    assert f"{visible:.1%} of pairs\n16 full, 8 partial and 40 skipped" in figure.axes[0].get_title()
