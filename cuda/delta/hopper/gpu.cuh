#pragma once

// How Hopper takes the steps of the delta rule's kernels: with TMA and wgmma. ../sm80/gpu.cuh describes each step.

#include <heddle/cuda/delta/chunks.cuh>
#include <heddle/cuda/delta/products.cuh>
#include <heddle/cuda/ptx/hopper/wgmma.cuh>

namespace heddle::cuda::delta {

template <typename T>
struct Hopper {
  using Element = T;

  static constexpr int kSliceChannels = hopper::kPanelColumns;
  static constexpr int kGradientStages = 3;

  template <int kColumns>
  using Tile = hopper::Tile<kChunk, kColumns>;

  using Source = hopper::TensorMap;
  static Source source_of(const HeadsView& tensor) { return hopper::tensor_map(tensor, kChunk); }

  struct Copies {
    hopper::Barrier& arrived;
    uint32_t bytes = 0;

    template <int kColumns>
    HEDDLE_DEVICE void load(Tile<kColumns>& tile, const Source& source, const Span& chunk, int head, int column = 0) {
      tile.load(source, {source, {chunk.batch, head, chunk.first, chunk.count}}, 0, column, arrived);
      bytes += sizeof(tile);
    }

    template <typename Object>
    HEDDLE_DEVICE void load(Object& target, const Object& source) {
      hopper::tma_load_bytes(&target, &source, sizeof(Object), arrived);
      bytes += sizeof(Object);
    }

    template <typename Object>
    HEDDLE_DEVICE void put(Object& target, const Object& value) {
      target = value;
    }
  };

  /// One thread starts all copies, so only its `load` moves on.
  template <typename Stage, int kStages, int kThreads>
  class Ring {
   public:
    template <typename Load>
    HEDDLE_DEVICE void start(Load& load) {
      if (thread_index() == 0) {
        for (hopper::Barrier& barrier : arrived_) barrier.init(1);
      }
      wait_for_tiles();
#pragma unroll 1
      for (int item = 0; item < kStages - 1; ++item) fill(item, load);
    }

    template <typename Load>
    HEDDLE_DEVICE const Stage& take(uint32_t item, Load& load) {
      __syncthreads();
      fill(item + kStages - 1, load);
      arrived_[item % kStages].wait(item / kStages % 2);
      return stages_[item % kStages];
    }

   private:
    template <typename Load>
    HEDDLE_DEVICE void fill(uint32_t item, Load& load) {
      if (warp_index() == 0 && hopper::elect_one()) {
        Copies copies{arrived_[item % kStages]};
        load(stages_[item % kStages], copies);
        copies.arrived.arrive_expecting(copies.bytes);
      }
      __syncwarp();
    }

    Stage stages_[kStages];
    hopper::Barrier arrived_[kStages];
  };

  template <typename Storage>
  HEDDLE_DEVICE static Storage& shared_storage() {
    return hopper::shared_storage<Storage>();
  }

  template <int kLength, int kColumns, typename Left, typename Right>
  HEDDLE_DEVICE static void start_adding(Fragment<kColumns>& sum, const Left& left, const Right& right) {
    hopper::start_accumulating_gemm<T, kLength>(sum, operand_of(left), operand_of(right));
  }

  template <int kColumns, int kLength, typename Right>
  HEDDLE_DEVICE static void start_adding(Fragment<kColumns>& sum, PackedFragment<kLength>& left, const Right& right) {
    hopper::start_accumulating_gemm<T>(sum, left, operand_of(right));
  }

  template <int kLength, int kColumns, typename Left, typename Right>
  HEDDLE_DEVICE static void start_product(Fragment<kColumns>& product, const Left& left, const Right& right) {
    hopper::start_gemm<T, kLength>(product, operand_of(left), operand_of(right));
  }

  template <int kColumns, int kLength, typename Right>
  HEDDLE_DEVICE static void start_product(Fragment<kColumns>& product, PackedFragment<kLength>& left,
                                          const Right& right) {
    hopper::start_gemm<T>(product, left, operand_of(right));
  }

  template <int kPending, typename... Sums>
  HEDDLE_DEVICE static void wait_for_products(Sums&... sums) {
    hopper::wait_for_gemms<kPending>(sums...);
  }

  HEDDLE_DEVICE static void wait_for_tiles() {
    hopper::fence_shared_for_async_proxy();
    __syncthreads();
  }

  template <int kColumns>
  HEDDLE_DEVICE static void write(Tile<kColumns>& tile, int row, int column, const PackedFragment<16>& block) {
    tile.write(row, column, block);
  }

  template <int kWarps>
  struct Stores {
    hopper::Staging staging[kWarps];

    template <int kColumns>
    HEDDLE_DEVICE void store(const Fragment<kColumns>& fragment, const sm80::Rows<T>& target) {
      hopper::store_rows(fragment, staging[warp_index()], target.corner, target.stride, target.count, target.columns);
    }

    HEDDLE_DEVICE void store_transposed(const Fragment<kChunk>& fragment, const sm80::Rows<T>& target) {
      hopper::store_columns(fragment, staging[warp_index()], target.corner, target.stride, target.columns,
                            target.count);
    }
  };

 private:
  template <typename AnyTile, bool kAreRows>
  HEDDLE_DEVICE static auto operand_of(const TileVectors<AnyTile, kAreRows>& vectors) {
    if constexpr (kAreRows) {
      return hopper::rows_of(vectors.tile, vectors.first_vector, vectors.first_element);
    } else {
      return hopper::columns_of(vectors.tile, vectors.first_vector, vectors.first_element);
    }
  }
};

}  // namespace heddle::cuda::delta
