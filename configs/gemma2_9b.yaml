# Gemma 2 9B's architecture, for 64 v6e chips: megattn check gemma2_9b --topology v6e:8x8
version: 1
extends: llama3_8b
output_dir: runs/gemma2_9b

model:
  num_layers: 42
  vocab_size: 256000
  tie_embeddings: true
  scale_embeddings: true
  activation: gelu
  post_norms: true
  logit_softcap: 30.0
  keep_outputs: true          # the post-norms' gradients need them, and recomputing them takes two more matmuls
  attention:
    hidden_size: 3584
    num_attention_heads: 16
    num_query_groups: 8
    kv_channels: 256
    softcap: 50.0
    rotary_base: 10000
    layernorm_epsilon: 1e-6
  layer_pattern:
    - window_size: [4095, 0]  # this equals Hugging Face's sliding_window: 4096
    - {}

data:
  separator: 1                # <eos>

train:
  accumulation_steps: 4       # with those outputs, a chip has room for one row at a time
