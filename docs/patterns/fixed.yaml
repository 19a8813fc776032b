type: BlockSparseAttention
block_size: 16
pattern:
  type: fixed
