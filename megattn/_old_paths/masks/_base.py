from megattn.masks.base import Both, Either, Mask, Not
from megattn.masks.pairs import Bounds, Pairs, Rectangles
