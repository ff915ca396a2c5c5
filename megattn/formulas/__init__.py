"""Represents a traced mask_mod or score_mod as an elementwise formula that hashes by value.

Only `tensors` and `tracing` need torch.
"""
