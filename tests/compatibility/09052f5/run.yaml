device: cpu
output_dir: out
model:
  num_layers: 1
  ffn_hidden_size: 4
  tie_embeddings: true
  attention: {hidden_size: 4, num_attention_heads: 1, score_mod: alibi}
data: {path: texts.jsonl, seq_length: 16, cache_dir: tokens}
train: {steps: 2, batch_size: 2, lr: 0.01, checkpoint_every: 2, checkpoint_dir: checkpoints}
sample: {tokens: 0}
