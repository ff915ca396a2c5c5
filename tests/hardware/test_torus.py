"""A mesh on the chips of a slice."""

import itertools
import random

import numpy as np
import pytest

from megattn.hardware.torus import ring_layout


@pytest.mark.parametrize(
    ("sides", "shape", "longest_hop", "widest_group"),
    [
        ((8, 8, 1), (1, 4, 16, 1), 1, 0),  # llama3_8b_128k
        ((16, 16, 1), (2, 4, 32, 1), 1, 0),
        ((2, 4, 1), (1, 1, 8, 1), 1, 0),
        ((2, 2, 1), (2, 1, 2, 1), 1, 0),
        ((4, 4, 4), (1, 1, 64, 1), 1, 0),
        ((4, 4, 12), (1, 16, 12, 1), 1, 0),
        ((4, 4, 12), (1, 64, 3, 1), 2, 0),  # An odd ring cannot close on a grid.
        ((8, 8, 1), (1, 2, 8, 4), 2, 2),
    ],
)
def test_the_context_axis_is_a_ring_of_neighbours(sides, shape, longest_hop, widest_group):
    coords = list(itertools.product(*map(range, sides)))
    random.Random(0).shuffle(coords)
    layout = ring_layout(coords, shape)
    assert layout.shape == shape and sorted(layout.ravel()) == list(range(len(coords)))
    places = np.array(coords)[layout]
    assert np.abs(places - np.roll(places, 1, 2)).sum(-1).max() == longest_hop
    assert np.ptp(places, axis=3).sum(-1).max() == widest_group
