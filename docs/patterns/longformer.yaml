type: BlockSparseAttention
block_size: 16
pattern:
  type: longformer
  global_block_indices: [0, 16]
