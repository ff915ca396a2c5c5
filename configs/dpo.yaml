# Tunes a chat model on preferences by DPO. Each prompt is computed once for both of its answers. It needs the hf extra:
#   megattn train dpo model.init_from=Qwen/Qwen3-0.6B data.path=preferences.jsonl
version: 1
output_dir: runs/dpo

model:
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct  # this is also the frozen reference

data:
  path: preferences.jsonl     # set this to your data
  prompt_key: prompt          # null if the two other columns each hold the whole conversation
  chosen_key: chosen
  rejected_key: rejected
  seq_length: 1024            # for a prompt and both of its answers

train:
  steps: 100
  batch_size: 4               # rows, each with as many pairs as fit
  accumulation_steps: 4
  dpo_beta: 0.1
  lr: 1e-6
  warmup_steps: 10
  weight_decay: 0
  eval_every: 25
  eval_batches: 4
  checkpoint_every: 50

sample:
  tokens: 32
