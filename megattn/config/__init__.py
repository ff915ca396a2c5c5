"""The training config: its keys, and the loading of YAML files and overrides. Nothing here loads torch."""

from megattn.layers.config import AttentionConfig as AttentionConfig  # Stored pickles look for it here.
