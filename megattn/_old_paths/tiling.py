from megattn.core.tiling import Tiles, Tiling
