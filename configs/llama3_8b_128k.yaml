# Llama 3 8B on rows of 131,072 tokens, for 64 v6e chips: megattn check llama3_8b_128k --topology v6e:8x8
version: 1
extends: llama3_8b
output_dir: runs/llama3_8b_128k

data:
  seq_length: 131072

mesh:
  fsdp: 4
  context: 16                 # each chip holds 8,192 tokens of a row
  context_strategy: ulysses   # for attention, a chip trades them for two heads of the whole row

train:
  batch_size: 16
