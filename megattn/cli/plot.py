"""`megattn plot CONFIG [key=value ...]` draws each layer's mask on a row of the first training batch."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from megattn.cli.common import add_config_arguments
from megattn.common.errors import InputError
from megattn.data.load import load_data
from megattn.data.rows import PreferenceRows
from megattn.layers.config import AttentionConfig
from megattn.layers.selectors.settings import random_blocks
from megattn.masks import Mask, causal
from megattn.masks.selection import Selected
from megattn.plot import plot_mask
from megattn.training.run_config import load_config

_ACROSS = 4  # the most panels side by side


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--row", type=int, default=0, help="of the first training batch (default: 0)")
    parser.add_argument("--head", type=int, default=0, help="the query head (default: 0)")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help=".png, .svg or .pdf (default: output_dir/masks.png)"
    )


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config, arguments.overrides)
    layers, path = config.model.pattern(), arguments.output or Path(config.output_dir).expanduser() / "masks.png"
    counts = {"row": config.train.batch_size, "head": min(layer.num_attention_heads for layer in layers)}
    for name, count in counts.items():
        if not 0 <= getattr(arguments, name) < count:
            raise InputError(f"--{name} must be from 0 to {count - 1}, got {getattr(arguments, name)}")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--output must name a .png, .svg or .pdf file, got {path}")
    ids, length = load_data(config).rows.batch(0, arguments.row + 1).segment_ids, config.data.seq_length
    parents = PreferenceRows.parents(length) if config.data.has_preferences else None

    kinds = config.model.kinds()
    across, down = min(len(kinds), _ACROSS), -(-len(kinds) // _ACROSS)
    figure = Figure(figsize=(5 * across, 5.7 * down), layout="constrained")
    for index, (layer, numbers) in enumerate(kinds):
        axes, tiles = figure.add_subplot(down, across, index + 1), layer.tiling and layer.tiling.forward
        tile, row, head = tiles.query if tiles else 256 if length > 256 else 128, arguments.row, arguments.head
        try:
            mask = _mask(layer, ids[row], config.seed)
            plot_mask(mask, length, segment_ids=ids, segment_parents=parents, row=row, head=head, tile=tile, axes=axes)
        except ValueError as error:
            raise InputError(str(error)) from None
        about = "" if layer.selector is None else f", with random scores in place of {layer.selector.kind}'s"
        axes.set_title(f"{_named(numbers)}{about}\n{axes.get_title()}", fontsize=10)
        print(axes.get_title().replace("\n", "; "))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"The picture is in {path}")
    return 0


def _mask(layer: AttentionConfig, ids: np.ndarray, seed: int) -> Mask | None:
    """A selector's choices depend on the weights, so its picture shows only how many blocks it takes, and where."""
    if (selector := layer.selector) is None:
        return layer.build_mask()
    tokens = np.arange(len(ids))
    firsts = np.maximum.accumulate(np.where(ids != np.roll(ids, 1), tokens, 0))
    blocks = random_blocks(tokens - firsts, selector, np.random.default_rng(seed))
    starts = np.where(blocks < 0, -1, firsts[:, None] + blocks * selector.block_size).astype(np.int32)
    return causal() & Selected(starts[None, None], selector.block_size, are_starts=True)


def _named(layers: list[int]) -> str:
    return f"Layer{'s' * (len(layers) > 1)} {', '.join(map(str, layers[:3]))}{', ...' * (len(layers) > 3)}"
