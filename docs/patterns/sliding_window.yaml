type: BlockSparseAttention
block_size: 16
pattern:
  type: sliding_window
  num_sliding_window_blocks: 5
