# Qwen3-30B-A3B's architecture, for 64 v6e chips: megattn check qwen3_30b_a3b --topology v6e-64
# It needs the hf extra. To start from the published weights, add model.init_from=Qwen/Qwen3-30B-A3B.
version: 1
device: xla
output_dir: runs/qwen3_30b_a3b

model:
  recompute: true
  transformers:               # the keys of a config.json
    model_type: qwen3_moe
    vocab_size: 151936
    hidden_size: 2048
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 768
    norm_topk_prob: true
    max_position_embeddings: 40960
    rope_theta: 1000000

data:
  path: null                  # set this to your Megatron .bin and .idx files
  tokenizer: null
  separator: 151643           # <|endoftext|>
  seq_length: 8192
  validation_fraction: 0.001

mesh:
  fsdp: 64

train:
  steps: 100000
  batch_size: 256             # a chip gathers every expert's weights, so it should take many tokens at once
  balance_rows: true
  precision: bfloat16
  bfloat16_residual: true
  loss_chunks: 8
  balancing_weight: 0.001
  lr: 3e-4
  warmup_steps: 2000
  eval_every: 1000
  checkpoint_every: 500
  checkpoint_dir: null        # on a pod, set this to a place that all hosts share, such as gs://BUCKET/qwen3_30b_a3b

sample:
  tokens: 0
