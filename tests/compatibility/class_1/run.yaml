device: cpu
output_dir: run
model:
  init_from: stock
  lora: {rank: 2}
data: {path: texts.jsonl, tokenizer: bytes, seq_length: 24, validation_fraction: 0, pack: false}
train: {steps: 2, batch_size: 2, lr: 1e-2, schedule: constant, optimizer: muon}
sample: {tokens: 0}
