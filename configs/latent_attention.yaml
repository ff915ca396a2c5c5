# The tiny model with DeepSeek's multi-head latent attention. A cache holds 48 numbers for each token and layer.
version: 1
extends: tiny
output_dir: runs/latent_attention

model:
  attention:
    multi_latent_attention: true
    num_query_groups: null    # every head grows its own key and value from the latent
    q_lora_rank: 64
    kv_lora_rank: 32          # the latent's width
    qk_head_dim: 32
    qk_pos_emb_head_dim: 16   # RoPE turns these channels, whose key all heads share
    v_head_dim: 32
  layer_pattern: []
