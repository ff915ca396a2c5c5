from megattn.hardware.chips import GIB
from megattn.hardware.slices import Slice, find_slice
