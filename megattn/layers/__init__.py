"""The attention layer, `SparseSelfAttention`, with its config and its rotary position embeddings."""
