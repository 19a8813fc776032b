type: BlockSparseAttention
block_size: 16
pattern:
  type: dense
  attention: unidirectional
