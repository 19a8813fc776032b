#pragma once

// A TokenTile holds queries, keys, values or their gradients as vectors of channels, whichever of the two axes is dense
// in memory. wgmma reads a tile along either axis, so neither order is ever transposed.

#include <heddle/cuda/ptx/hopper/wgmma.cuh>

namespace heddle::cuda::hopper {

template <int kTokens, int kChannels, bool kChannelsFirst>
class TokenTile {
 public:
  /// Returns the TMA descriptor that `load` takes. Unless channels come first, a load may bring a `run` of fewer
  /// tokens.
  static TensorMap map_of(const HeadsView& tensor, int run = kTokens) {
    return kChannelsFirst ? tensor_map(tensor.transposed(), kChannels) : tensor_map(tensor, run);
  }

  /// Where channels come first, `tokens` must be all of a head's.
  HEDDLE_DEVICE static LocatedRows locate(const TensorMap& map, const HeadRows& tokens) {
    return {map, kChannelsFirst ? HeadRows{tokens.batch, tokens.head, 0, map.rows} : tokens};
  }

  /// Starts the TMA copy from (`token`, `channel`) of `tokens` to `tile_token`. What lies outside them arrives as
  /// zeros.
  HEDDLE_DEVICE void load(const TensorMap& map, const LocatedRows& tokens, int token, int channel, Barrier& arrived,
                          int tile_token = 0) {
    kChannelsFirst ? tile_.load(map, tokens, channel, token, arrived)
                   : tile_.load(map, tokens, token, channel, arrived, tile_token);
  }
  HEDDLE_DEVICE void load(const TensorMap& map, const HeadRows& tokens, int token, int channel, Barrier& arrived) {
    load(map, locate(map, tokens), token, channel, arrived);
  }

  /// Returns the tokens from `first`, as an operand of a GEMM whose K axis is the channels.
  HEDDLE_DEVICE auto tokens(int first = 0) const {
    if constexpr (kChannelsFirst) {
      return columns_of(tile_, first);
    } else {
      return rows_of(tile_, first);
    }
  }

  /// Returns the channels from `first`, as an operand of a GEMM whose K axis is the tokens from `token`.
  HEDDLE_DEVICE auto channels(int first = 0, int token = 0) const {
    if constexpr (kChannelsFirst) {
      return rows_of(tile_, first, token);
    } else {
      return columns_of(tile_, first, token);
    }
  }

 private:
  Tile<kChannelsFirst ? kChannels : kTokens, kChannelsFirst ? kTokens : kChannels> tile_;
};

/// Stores a warp's fragment with its corner at (`token`, `channel`) of one head, but no more than `tokens` of its rows.
template <typename T, bool kChannelsFirst, int kChannels>
HEDDLE_DEVICE void store_tokens(const Fragment<kChannels>& fragment, Staging& staging, const HeadsView& tensor,
                                int batch, int head, int token, int channel, int tokens) {
  T* const first = tensor.row<T>(batch, head, token);
  if constexpr (kChannelsFirst) {
    store_columns(fragment, staging, first + (channel * tensor.column_stride), tensor.column_stride, tokens,
                  tensor.columns - channel);
  } else {
    store_rows(fragment, staging, first + channel, tensor.row_stride, tokens, tensor.columns - channel);
  }
}

}  // namespace heddle::cuda::hopper
