# Continues a published model on your data, on a laptop or one accelerator. It needs the hf extra:
#   megattn train finetune model.init_from=Qwen/Qwen3-0.6B data.path=my_texts/
version: 1
output_dir: runs/finetune

model:
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct  # this gives the architecture, the weights and the tokenizer

data:
  path: null                  # set this to your data; null is Python's standard library
  seq_length: 512

train:
  steps: 100
  batch_size: 4
  accumulation_steps: 2
  lr: 5e-5                    # far below a rate for training from scratch, which would undo what the model knows
  warmup_steps: 10
  weight_decay: 0
  eval_every: 25
  eval_batches: 4
  checkpoint_every: 50

sample:
  tokens: 32
