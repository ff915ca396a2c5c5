# Llama 3 8B's architecture, for 64 v5e chips: megattn check llama3_8b_v5e --topology v5litepod-64
version: 1
extends: llama3_8b
output_dir: runs/llama3_8b_v5e

train:
  accumulation_steps: 4       # 16 GiB of HBM have room for one row at a time
