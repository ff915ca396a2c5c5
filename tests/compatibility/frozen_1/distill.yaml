version: 1
device: cpu
output_dir: distill
model:
  init_from: dpo
  layer_changes: {1: {window_size: [2, 0], first_tokens: 1}}
train: {steps: 2, batch_size: 2, lr: 0.01, schedule: constant, checkpoint_every: 2, distill: 1, freeze: [embedding]}
data: {path: pairs.jsonl, text_key: prompt, seq_length: 64, validation_fraction: 0}
sample: {tokens: 0}
