from megattn.masks.heads import PerHead
