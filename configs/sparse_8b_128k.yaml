# An 8B model whose tokens each see 16 blocks of 128 keys among 131,072, for 64 v6e chips:
#   megattn check sparse_8b_128k --topology v6e:8x8
version: 1
extends: llama3_8b_128k
output_dir: runs/sparse_8b_128k

model:
  attention:
    num_query_groups: 2       # The 16 heads of a group share each fetch of a block.
    selector: {kind: moba, block_size: 128, blocks: 16}

mesh:
  context_strategy: all_gather
