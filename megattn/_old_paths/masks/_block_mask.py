from megattn.masks.flex_block_mask import PerRow
