type: BlockSparseAttention
block_size: 16
pattern:
  type: variable
  local_window_blocks: [2, 4, 8]
  num_random_blocks: 1
