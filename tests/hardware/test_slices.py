"""Cloud TPU's names for slices."""

import pytest

from megattn.common.errors import InputError
from megattn.hardware.chips import find_slice


@pytest.mark.parametrize(
    ("name", "topology", "chips"),
    [
        ("v6e-64", "v6e:8x8", 64),
        ("V6E-8", "v6e:2x4", 8),
        ("v5litepod-16", "v5e:4x4", 16),
        ("v5e-256", "v5e:16x16", 256),
        ("v5p-128", "v5p:4x4x4", 64),
        ("v4-8", "v4:2x2x1", 4),
    ],
)
def test_an_accelerator_type_gives_its_shape(name, topology, chips):
    assert find_slice(name) == find_slice(topology) and find_slice(name).chips == chips


@pytest.mark.parametrize(
    ("name", "words"),
    [("v6e-48", "sizes 1, 4, 8, 16, 32, 64, 128, 256, or give the shape"), ("v3-8", "chip v3"), ("v6e", "v6e-64")],
)
def test_a_name_that_fits_no_slice_is_refused(name, words):
    with pytest.raises(InputError, match=words):
        find_slice(name)
