# Trains LoRA adapters on a published model, and leaves its own weights as they are. It needs the hf extra:
#   megattn train lora data.path=my_texts/
#   megattn export runs/lora my_adapter --adapter
extends: finetune
output_dir: runs/lora

model:
  lora: {rank: 16, alpha: 32}

train:
  lr: 5e-4
