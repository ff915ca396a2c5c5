# Llama 3 8B's architecture, for 64 v6e chips: megattn check llama3_8b --topology v6e:8x8
# A larger slice repeats this mesh along the `data` axis. On 256 chips, train.accumulation_steps=1 runs the same batch.
version: 1
device: xla
output_dir: runs/llama3_8b

model:
  num_layers: 32
  ffn_hidden_size: 14336
  vocab_size: 128256
  recompute: true
  keep_attention: true        # keep_qkv is estimated to add under 1%, for 6 GiB
  scan_layers: true
  attention:
    hidden_size: 4096
    num_attention_heads: 32
    num_query_groups: 8
    rotary_base: 500000

data:
  path: null                  # set this to your Megatron .bin and .idx files
  tokenizer: null
  separator: 128001           # <|end_of_text|>
  seq_length: 8192
  validation_fraction: 0.001

mesh:
  fsdp: 64

train:
  steps: 100000
  batch_size: 256
  accumulation_steps: 2       # a chip takes two rows at once, which hides the collectives
  balance_rows: true
  precision: bfloat16
  bfloat16_residual: true
  lr: 3e-4
  warmup_steps: 2000
  eval_every: 1000
  checkpoint_every: 500
  checkpoint_dir: null        # on a pod, set this to a place that all hosts share, such as gs://BUCKET/llama3_8b

sample:
  tokens: 0
