type: BlockSparseAttention
block_size: 16
pattern:
  type: strided
  stride: 6
