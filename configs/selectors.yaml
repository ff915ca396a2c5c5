# A byte-level GPT in which each token sees 4 blocks of 16 keys, on a laptop. docs/layer.md compares its selectors.
version: 1
extends: tiny
output_dir: runs/selectors

model:
  num_layers: 3
  attention:
    selector: {kind: moba, block_size: 16, blocks: 4}
  layer_pattern: []

data:
  seq_length: 512

train:
  steps: 1000
  warmup_steps: 50
  eval_every: 100
  eval_batches: 16
