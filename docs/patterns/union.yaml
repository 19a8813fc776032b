type: BlockSparseAttention
block_size: 16
pattern:
  type: union
  attention: unidirectional
  patterns:
    - {type: sliding_window, num_sliding_window_blocks: 7}
    - {type: fixed, num_local_blocks: 8}
