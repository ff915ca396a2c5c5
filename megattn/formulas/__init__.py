"""A traced mask_mod or score_mod: an elementwise formula that hashes by value. Only `tensors` needs torch."""
