version: 1
device: cpu
model:
  num_layers: 2
  ffn_hidden_size: 8
  tie_embeddings: true
  init_std: 0.3
  attention: {hidden_size: 8, num_attention_heads: 2}
train: {steps: 2, batch_size: 2, lr: 0.01, schedule: constant, checkpoint_every: 2, keep_checkpoints: 1}
data: {path: pairs.jsonl, seq_length: 64, validation_fraction: 0, prompt_key: prompt, chosen_key: chosen, rejected_key: rejected}
sample: {tokens: 0}
output_dir: dpo
