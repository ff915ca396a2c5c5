version: 1
device: cpu
output_dir: out
model:
  num_layers: 1
  ffn_hidden_size: 2
  tie_embeddings: true
  init_std: 0.5
  attention: {hidden_size: 2, num_attention_heads: 1}
data: {path: texts, seq_length: 16, validation_fraction: 0.2}
train: {steps: 5, batch_size: 2, lr: 0.05, schedule: constant, eval_every: 1}
sample: {tokens: 0}
