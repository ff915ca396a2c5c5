from megattn.masks.mask_mod import Mod
