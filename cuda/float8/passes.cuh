#pragma once

// Lets a kernel write its result in FP8 although it cannot work in the square tiles of cast.cuh. The kernel itself is
// launched in each of the three passes that cast.cuh describes, and writes the plain copy. A fourth launch transposes
// those bytes, if that copy is wanted too.

#include <heddle/cuda/float8/maxima.cuh>
#include <heddle/cuda/runtime/launch.cuh>

#include <algorithm>

namespace heddle::cuda::float8 {

enum class Pass : uint8_t { kSample, kCast, kRepeat };

/// A pass computes every `row_step`-th row.
HEDDLE_HOST_DEVICE constexpr int row_step(Pass pass) { return pass == Pass::kSample ? kSampleStride : 1; }

/// Each of the kernel's threads calls this first, and returns if it is false.
template <Pass kPass>
HEDDLE_DEVICE bool begin_pass(const Copies& copies) {
  wait_for_earlier_kernels();
  return kPass != Pass::kRepeat || copies.maxima->needed_scale != 0;
}

/// Returns the launch of a pass whose work has `shares`. In the last pass few blocks take all of those, so that the
/// usual case of nothing to do is quick.
inline Grid grid_of(Pass pass, int64_t shares, int threads) {
  return {.blocks = pass == Pass::kRepeat ? std::min<int64_t>(shares, 2 * sm_count()) : shares,
          .threads = threads,
          .programmatic_dependent_launch = true};
}

/// Calls `work(share)` for each of the block's shares in such a launch. `shares` counts those of all the rows.
template <Pass kPass, typename Work>
HEDDLE_DEVICE void for_each_share(int64_t shares, Work work) {
  if constexpr (kPass == Pass::kRepeat) {
    for (int share = block_index(); share < shares; share += static_cast<int>(gridDim.x)) {
      work(share);
      __syncthreads();  // The share's shared memory has been read.
    }
  } else {
    work(block_index());
  }
}

/// A thread's part of a pass. Whole warps construct it and finish it.
template <Type kType, Pass kPass>
class PlainWriter {
 public:
  HEDDLE_DEVICE explicit PlainWriter(const Copies& copies) : copies_(copies) {
    if constexpr (kPass == Pass::kCast) scale_ = sampled_scale(*copies.maxima, kType);
    if constexpr (kPass == Pass::kRepeat) scale_ = copies.maxima->needed_scale;
  }

  /// Writes the numbers from `index` of the matrix.
  template <int kSize>
  HEDDLE_DEVICE void write(int64_t index, const Vector<float, kSize>& floats) {
    largest_ = largest_magnitude(floats, largest_);
    if constexpr (kPass != Pass::kSample) {
      const auto bytes = round_vector<kType>(floats, inverse_of(scale_));
      auto* const target = static_cast<uint8_t*>(copies_.plain) + index;
      *reinterpret_cast<std::remove_const_t<decltype(bytes)>*>(target) = bytes;
    }
  }

  HEDDLE_DEVICE void finish() const {
    if constexpr (kPass == Pass::kSample) {
      const float largest = max_over_lanes(largest_, kWarpSize);
      if (lane_index() == 0) raise_atomically(copies_.maxima->of_sample[block_index() % kSampleBlocks], largest);
    } else {
      if (block_index() == 0 && thread_index() == 0) *copies_.plain_scale = scale_;
      if (kPass == Pass::kCast) check_scale(*copies_.maxima, scale_, largest_, kType);
    }
  }

 private:
  const Copies& copies_;
  float scale_ = 0;
  float largest_ = 0;
};

/// Runs of columns that are `spacing` apart. Each number is a multiple of kVector.
struct ColumnRuns {
  int first = 0;
  int width = 0;
  int count = 1;
  int spacing = 0;
};

/// Runs a pass over those columns of a gradient that no kernel of the pass computes. `matrix` has them in bfloat16.
/// Unless `partial_rows` is 0, it also writes those columns of as many partial sums.
void pass_over_stored(Pass pass, const void* matrix, const ColumnRuns& columns, const Copies& copies,
                      int64_t partial_rows, cudaStream_t stream);

/// Calls `launch_pass<Pass>()` for each pass. `copies` has a plain copy. Its partial sums are left to the kernel.
template <typename Launch>
void run_passes(const Copies& copies, cudaStream_t stream, Launch launch_pass) {
  check(cudaMemsetAsync(copies.maxima, 0, sizeof(Maxima), stream), "clearing the FP8 maxima");
  launch_pass.template operator()<Pass::kSample>();
  launch_pass.template operator()<Pass::kCast>();
  launch_pass.template operator()<Pass::kRepeat>();
  if (copies.transposed != nullptr) transpose(copies, stream);
}

}  // namespace heddle::cuda::float8
