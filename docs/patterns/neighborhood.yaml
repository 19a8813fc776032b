type: BlockSparseAttention
block_size: 16
pattern:
  type: neighborhood
  width: 96
  radius: 1
