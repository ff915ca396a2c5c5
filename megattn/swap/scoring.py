"""Scores ordinary token sequences with a swapped model, and computes each common prefix only once."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from megattn.masks.base import whole_number
from megattn.swap.family import is_library_model, parameters_of
from megattn.swap.segment_ids import context_in


class Merged(NamedTuple):
    tokens: np.ndarray  # [rows, length]
    segment_ids: np.ndarray  # the same, with -1 for padding
    segment_parents: np.ndarray  # [rows, twice the number of sequences]
    places: list[np.ndarray]  # of each sequence's tokens, in the flattened rows


def merge(sequences: Sequence[np.ndarray], row_length: int | None) -> Merged:
    """In sorted order, a sequence shares with the one before it all that it shares with any earlier one."""
    rows: list[list[tuple[np.ndarray, int]]] = [[]]  # Each piece has its tokens, and the column that it continues.
    found, filled = {}, 0
    earlier = path = np.zeros(0, np.int64)
    for number in sorted(range(len(sequences)), key=lambda n: sequences[n].astype(">i8").tobytes()):
        tokens = sequences[number]
        most = min(len(tokens), len(earlier))
        shared = int(np.append(tokens[:most] != earlier[:most], True).argmax())
        if row_length is not None and filled + len(tokens) - shared > row_length:
            rows, filled, shared = [*rows, []], 0, 0
        if shared < len(tokens):
            rows[-1].append((tokens[shared:], path[shared - 1] if shared else -1))
        earlier, path = tokens, np.r_[path[:shared], filled + np.arange(len(tokens) - shared)]
        found[number], filled = (len(rows) - 1, path), filled + len(tokens) - shared

    length = row_length or max(filled, 1)
    shapes = (length, 0), (length, -1), (2 * len(sequences), -1)
    inputs, ids, parents = (np.full((len(rows), size), fill) for size, fill in shapes)
    for row, pieces in enumerate(filter(None, rows)):
        own = np.concatenate([tokens for tokens, _ in pieces])
        starts, forks = np.cumsum([0, *(len(x) for x, _ in pieces[:-1])]), np.array([fork for _, fork in pieces])
        follows = np.arange(len(own)) - 1
        follows[starts] = forks
        edges = np.union1d(starts, forks + 1)
        inputs[row, : len(own)] = own
        ids[row, : len(own)] = np.searchsorted(edges, np.arange(len(own)), "right") - 1
        parents[row, : len(edges)] = np.where(follows[edges] < 0, -1, ids[row, follows[edges]])
    return Merged(inputs, ids, parents, [row * length + path for _, (row, path) in sorted(found.items())])


def log_probs(
    model: nn.Module,
    sequences: Tensor | Sequence[Sequence[int] | Tensor],
    attention_mask: Tensor | None = None,
    *,
    last: int | None = None,
    temperature: float = 1.0,
    row_length: int | None = None,
    return_entropy: bool = False,
) -> Any:
    """Returns the log-probability of each token after the first, given those before it. It is differentiable.

    A tensor [N, L] gives a tensor [N, L - 1], with 0 for padding. A list gives a list, each one token shorter.

    Args:
        model: A swapped causal language model, or a wrapper around one.
        sequences: Token ids. They are read on the host.
        attention_mask: [N, L], with 0 for padding on either side.
        last: Scores only so many last columns, or for a list so many last tokens of each sequence.
        temperature: Divides the logits.
        row_length: Packs the tokens into rows of this length, which keeps shapes fixed. None makes a single row.
        return_entropy: Also returns the entropy of each prediction, in the same form.
    """
    if not isinstance(model, nn.Module) or not any(map(context_in, model.modules())):
        raise ValueError(f"log_probs needs a swapped model, got {type(model).__name__}: call megattn.swap_attention")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive, got {temperature}")
    table, real = _as_table(sequences, attention_mask)
    width = table.shape[1] - 1 if last is None else min(whole_number("last", last, 1), table.shape[1] - 1)
    needed = int(real.sum(1).max()) - 1  # Nothing follows a sequence's last token, so that is no input.
    if row_length is not None and whole_number("row_length", row_length, 1) < needed:
        raise ValueError(f"row_length is {row_length}, but the longest sequence needs {needed}: raise it")
    merged = merge([row[own][:-1] for row, own in zip(table, real, strict=True)], row_length)

    # The token before a target may lie in a shared segment, and then predicts the first token of several others.
    is_target = real & (real.cumsum(1) > 1)
    sources = np.zeros(table.shape, np.int64)
    sources[is_target] = np.concatenate(merged.places)
    table, is_target, sources = (x[:, x.shape[1] - width :] for x in (table, is_target, sources))
    rows, columns = np.divmod(sources, merged.tokens.shape[1])
    logits, columns = _logits(model, merged, columns, is_target)
    if (wrong := table[is_target & (table >= logits.shape[2])]).size:
        raise ValueError(f"sequences holds the token {wrong[0]}, but the model has only {logits.shape[2]}")

    row, column, targets, wanted = (
        torch.as_tensor(x).to(logits.device) for x in (rows, columns, table * is_target, is_target)
    )
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    every = (logits if temperature == 1 else logits / temperature).log_softmax(2)
    results = [every[row, column, targets]]
    if return_entropy:
        results.append(-(every.exp() * every.clamp(min=-1e30)).sum(2)[row, column])
    found: list[Any] = [torch.where(wanted, x, 0) for x in results]
    if not isinstance(sequences, Tensor):
        found = [[row[width - count :] for row, count in zip(x, is_target.sum(1).tolist(), strict=True)] for x in found]
    return tuple(found) if return_entropy else found[0]


def _as_table(sequences: Any, attention_mask: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens [N, L] and which of them are real. A list is padded on the left."""
    if not isinstance(sequences, Tensor) and attention_mask is not None:
        raise ValueError("attention_mask is for a padded tensor, but sequences is a list: leave it out")
    rows = [torch.as_tensor(x).cpu() for x in (sequences.cpu() if isinstance(sequences, Tensor) else sequences)]
    for row in rows or [torch.zeros(0)]:
        if row.dim() != 1 or not len(row) or row.is_floating_point() or row.dtype == torch.bool:
            found = f"{row.dtype} {tuple(row.shape)}" if rows else "none"
            raise ValueError(f"sequences must hold rows of one or more integer tokens, got {found}")
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max()) >= lengths.max() - lengths[:, None]
    table = np.zeros(real.shape, np.int64)
    table[real] = np.concatenate([row.numpy() for row in rows])
    if attention_mask is not None:
        given = torch.as_tensor(attention_mask).cpu().float().numpy()
        if given.shape != table.shape or not np.isin(given, (0, 1)).all():
            raise ValueError(f"attention_mask must hold 0 and 1 in the shape {table.shape}, got one of {given.shape}")
        real = given == 1
    if (table[real] < 0).any():
        raise ValueError(f"sequences holds the token {table[real].min()}: mark padding in attention_mask")
    return table, real


def _logits(model: nn.Module, merged: Merged, columns: np.ndarray, wanted: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """Returns logits [rows, columns, vocabulary], and where the given columns lie among them."""
    device, base = next(model.parameters()).device, next(filter(is_library_model, model.modules()), None)
    tokens, ids, parents = (torch.as_tensor(x).to(device) for x in merged[:3])
    options: dict[str, Any] = {} if base is None else {"use_cache": False}
    if base is not None and device.type == "xla":  # Without a mask, transformers reads the positions back.
        options["attention_mask"] = torch.ones_like(tokens)
    count = tokens.shape[1]
    if base is not None and "logits_to_keep" in parameters_of(base) and device.type not in ("xla", "tpu"):
        kept = np.union1d(columns[wanted], [0])  # On a TPU, each new number of them would be compiled anew.
        options["logits_to_keep"], count = torch.as_tensor(kept, device=device), len(kept)
        columns = np.searchsorted(kept, columns * wanted)
    output = model(tokens, segment_ids=ids, segment_parents=parents, **options)
    logits = output.get("logits") if isinstance(output, Mapping) else output[0] if type(output) is tuple else output
    if not isinstance(logits, Tensor) or logits.dim() != 3 or logits.shape[:2] != (len(tokens), count):
        raise ValueError(
            f"{type(model).__name__} must return logits [{len(tokens)}, {count}, vocabulary] for each token, got "
            f"{tuple(logits.shape) if isinstance(logits, Tensor) else type(output).__name__}"
        )
    return logits, columns
