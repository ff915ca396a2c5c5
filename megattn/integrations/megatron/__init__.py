"""Megatron-Core and NeMo: their settings, their weights, and a core attention for their layers."""
