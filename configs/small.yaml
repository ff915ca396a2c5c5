# A GPT-2-sized model for one TPU host or GPU. It needs the hf extra and your text: megattn train small data.path=...
version: 1
extends: tiny
output_dir: runs/small

model:
  num_layers: 12
  vocab_size: 50304           # GPT-2's 50,257, padded to a multiple of 128
  tie_embeddings: true
  attention:
    hidden_size: 768
    num_attention_heads: 6
  layer_pattern:
    - window_size: [511, 0]
    - {}

data:
  tokenizer: openai-community/gpt2
  seq_length: 2048

train:
  steps: 5000
  batch_size: 64
  accumulation_steps: 8
  precision: bfloat16
  lr: 6e-4
  warmup_steps: 200
  eval_every: 250
  checkpoint_every: 500
