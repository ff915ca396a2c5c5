# A byte-level GPT that learns Python's standard library on a laptop, with no download.
version: 1
seed: 0
device: auto
output_dir: runs/tiny

model:
  num_layers: 4
  attention:
    hidden_size: 128
    num_attention_heads: 4
    num_query_groups: 2
    softcap: 30.0
    qk_layernorm: true
  layer_pattern:              # the layers cycle through these entries
    - window_size: [63, 0]    # a local layer: each token sees itself and the 63 tokens before it
    - {}                      # a global layer: each token sees its whole document so far

data:
  path: null                  # set this to your .txt or .jsonl files, or to a folder of them
  tokenizer: bytes
  seq_length: 256

train:
  steps: 200
  batch_size: 8
  precision: float32
  lr: 3e-3
  warmup_steps: 20
  eval_every: 50
  eval_batches: 4

sample:
  prompt: "def "
