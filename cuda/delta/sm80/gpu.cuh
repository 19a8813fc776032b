#pragma once

// How every GPU from Ampere on takes the steps of the delta rule's kernels: with cp.async and mma.sync. The kernels are
// written for groups of four warps, each with 16 of a product's 64 rows, and take this struct or Hopper's as `Gpu`.

#include <heddle/cuda/delta/chunks.cuh>
#include <heddle/cuda/delta/products.cuh>

namespace heddle::cuda::delta {

template <typename T>
struct Sm80 {
  using Element = T;

  // Two stages of this width fit in a consumer card's shared memory.
  static constexpr int kSliceChannels = 32;
  static constexpr int kGradientStages = 2;

  template <int kColumns>
  using Tile = sm80::Tile<T, kChunk, kColumns>;

  /// What a kernel needs to load tiles of a tensor.
  using Source = HeadsView;
  static Source source_of(const HeadsView& tensor) { return tensor; }

  /// The copies into one stage of a ring.
  template <int kThreads>
  struct Copies {
    /// Loads a chunk's rows of one head, from `column` on. What lies outside them arrives as zeros.
    template <int kColumns>
    HEDDLE_DEVICE void load(Tile<kColumns>& tile, const Source& source, const Span& chunk, int head, int column = 0) {
      tile.template load<kThreads>(chunk.rows<T>(source, head).from(0, column));
    }

    template <typename Object>
    HEDDLE_DEVICE void load(Object& target, const Object& source) {
      sm80::load_object<kThreads>(target, source);
    }

    template <typename Object>
    HEDDLE_DEVICE void put(Object& target, const Object& value) {
      if (thread_index() == 0) target = value;
    }
  };

  /// A ring of stages in shared memory, all but one of which are being loaded. `load(stage, copies)` starts the copies
  /// of the next item, if there is one.
  template <typename Stage, int kStages, int kThreads>
  class Ring {
   public:
    template <typename Load>
    HEDDLE_DEVICE void start(Load& load) {
#pragma unroll 1
      for (int item = 0; item < kStages - 1; ++item) fill(item, load);
    }

    /// Waits for an item. The stage of the one before it is loaded anew, once the whole block has come here.
    template <typename Load>
    HEDDLE_DEVICE const Stage& take(uint32_t item, Load& load) {
      sm80::wait_for_committed_loads<kStages - 2>();
      fill(item + kStages - 1, load);
      return stages_[item % kStages];
    }

   private:
    template <typename Load>
    HEDDLE_DEVICE void fill(uint32_t item, Load& load) {
      Copies<kThreads> copies;
      load(stages_[item % kStages], copies);
      sm80::commit_loads();
    }

    Stage stages_[kStages];
  };

  template <typename Storage>
  HEDDLE_DEVICE static Storage& shared_storage() {
    return sm80::shared_storage<Storage>();
  }

  /// Starts to add a product over `kLength` elements. The left operand is in a tile, with a strip for each warp.
  template <int kLength, int kColumns, typename Left, typename Right>
  HEDDLE_DEVICE static void start_adding(Fragment<kColumns>& sum, const Left& left, const Right& right) {
    const int strip = sm80::fresh_thread_index() / kWarpSize % 4 * kFragmentRows;
    // A real loop keeps loads from starting so early that registers run out.
    multiply_add<kLength, /*kUnroll=*/2>(
        sum, [&](int k, int lane) { return left.template load<kLeft>(strip, k, lane); }, right);
  }

  /// Starts to add a product whose left operand is in registers. Neither fragment may be touched until it finishes.
  template <int kColumns, int kLength, typename Right>
  HEDDLE_DEVICE static void start_adding(Fragment<kColumns>& sum, PackedFragment<kLength>& left, const Right& right) {
    multiply_add<kLength, /*kUnroll=*/kLength>(
        sum, [&](int k, int /*lane*/) { return sm80::operand_at(left, k); }, right);
  }

  /// Does what `start_adding` does, to a sum of zeros.
  template <int... kLength, int kColumns, typename Left, typename Right>
  HEDDLE_DEVICE static void start_product(Fragment<kColumns>& product, Left&& left, const Right& right) {
    product = {};
    start_adding<kLength...>(product, left, right);
  }

  /// Waits for all products but the `kPending` latest. Here they have finished when they start.
  template <int kPending, typename... Sums>
  HEDDLE_DEVICE static void wait_for_products(Sums&... /*sums*/) {}

  /// Waits for the block, whose writes to tiles may then be operands.
  HEDDLE_DEVICE static void wait_for_tiles() { __syncthreads(); }

  template <int kColumns>
  HEDDLE_DEVICE static void write(Tile<kColumns>& tile, int row, int column, const PackedFragment<16>& block) {
    tile.write(row, block, column);
  }

  /// The scratch space through which each of a block's warps stores its results. None is needed here.
  template <int kWarps>
  struct Stores {
    template <int kColumns>
    HEDDLE_DEVICE void store(const Fragment<kColumns>& fragment, const sm80::Rows<T>& target) {
      store_pairs(fragment, target.corner, target.stride, target.count, target.columns);
    }

    HEDDLE_DEVICE void store_transposed(const Fragment<kChunk>& fragment, const sm80::Rows<T>& target) {
      const Lane lane;
      PackedFragment<kChunk> packed = pack<T>(fragment);
      for_each_pair<kChunk>([&](int group, int half) {
        const uint32_t pair = transpose_pairs(packed.at(group, half));
        const sm80::Rows<T> own = target.from((8 * group) + lane.row(0), lane.column(half, 0));
        if (own.count > 0 && own.columns > 0) *reinterpret_cast<uint32_t*>(own.corner) = pair;
      });
    }
  };

 private:
  template <int kLength, int kUnroll, int kColumns, typename Left, typename Right>
  HEDDLE_DEVICE static void multiply_add(Fragment<kColumns>& sum, Left left, const Right& right) {
    const int lane = Lane().index;
#pragma unroll kUnroll
    for (int k = 0; k < kLength; k += 16) {
      const Operand a = left(k, lane);
#pragma unroll
      for (int n = 0; n < kColumns; n += 16) {
        sm80::mma<T>(&sum.values[n / 2], a, right.template load<kRight>(n, k, lane));
      }
    }
  }
};

}  // namespace heddle::cuda::delta
