version: 1
device: cpu
output_dir: out
model:
  num_layers: 1
  ffn_hidden_size: 4
  vocab_size: 8
  init_std: 0.5
  attention: {hidden_size: 4, num_attention_heads: 2, num_query_groups: 1}
data: {path: tokens, tokenizer: null, separator: 0, seq_length: 8, validation_fraction: 0}
train: {steps: 5, batch_size: 2, lr: 0.05, schedule: constant, checkpoint_dir: checkpoints}
sample: {tokens: 0}
