from megattn.layers.config import AttentionConfig
