type: BlockSparseAttention
block_size: 16
pattern:
  type: literal
  layout:
    - xx...x
    - xxx...
    - .xxx..
    - x..xxx
