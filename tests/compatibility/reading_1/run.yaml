version: 1
device: cpu
output_dir: out
model:
  num_layers: 1
  ffn_hidden_size: 2
  tie_embeddings: true
  init_std: 0.5
  attention: {hidden_size: 2, num_attention_heads: 1, chunk_size: 8}
data:
  tokenizer: tok
  seq_length: 96
  validation_fraction: 0.2
  mix:
    chats: {path: chats, messages_key: messages, weight: 2}
    texts: {path: texts, weight: 1}
train: {steps: 5, batch_size: 3, lr: 0.05, schedule: constant, eval_every: 1, checkpoint_every: 2, keep_checkpoints: 9}
sample: {tokens: 0}
