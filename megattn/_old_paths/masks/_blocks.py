from megattn.masks.block_layout import Blocks
