# Teaches a model whose attention was changed to predict what it did before. `megattn convert` writes configs that
# extend this one. It needs the hf extra:
#   megattn train distill model.init_from=Qwen/Qwen3-0.6B model.attention.num_query_groups=4 data.path=my_texts/
version: 1
output_dir: runs/distill

model:
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct  # without your changes, this is also the teacher

data:
  path: null                  # set this to long texts of the kind that the model will see
  seq_length: 1024

train:
  distill: 1                  # the whole loss is the KL divergence from the teacher
  freeze: ["*", "!blocks.*.attention"]
  steps: 100
  batch_size: 1
  loss_chunks: 4
  lr: 2e-4
  warmup_steps: 10
  weight_decay: 0
  eval_every: 50
  eval_batches: 8
  checkpoint_every: 50

sample:
  tokens: 32
