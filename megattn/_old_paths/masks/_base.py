from megattn.masks.base import Both, Bounds, Either, Mask, Not, Pairs, Rectangles
