// Quantized attention's forward pass, after SageAttention and SageAttention2 (Zhang et al., 2024). With 8-bit
// GEMMs the softmax takes most of the time, so three warpgroups share the tensor cores, and each does one thing at
// a time.

#include <heddle/cuda/attention/common/scores.cuh>
#include <heddle/cuda/attention/common/softmax.cuh>
#include <heddle/cuda/attention/hopper/pipeline/persistent.cuh>
#include <heddle/cuda/attention/hopper/sage/stream.cuh>

namespace heddle::cuda::attention::sage {
namespace {

template <typename C>
using Probabilities = std::conditional_t<C::kFp8Values, ByteFragment<kKeys>, PackedFragment<kKeys>>;

/// The PV GEMM's two-level accumulator, as in SageAttention2. Tensor cores add to `partial`, in units of the latest
/// values' scale. In FP8 they cut its low bits at each addition, so every few steps it moves into a float32 accumulator
/// in shared memory.
template <typename C>
class OutputAccumulator {
 public:
  Fragment<C::kHeadDim> partial{};

  HEDDLE_DEVICE explicit OutputAccumulator(AccumulatorPanel* carried) : carried_(carried) {}

  /// Adds P V, where the values' scale is `unit`.
  HEDDLE_DEVICE void add(Probabilities<C>& probabilities, const typename C::Values& values, float unit) {
    const bool starts_anew = C::kFp8Values && steps_ % kStepsInRegisters == 0;
    if (starts_anew && steps_ > 0) carry();
    if (unit != unit_) {
      const float ratio = __fdividef(unit_, unit);
      scale_rows({ratio, ratio});
      unit_ = unit;
    }
    if constexpr (C::kFp8Values) {
      start_fp8_gemm(partial, probabilities, values, /*adds=*/!starts_anew);
      ++steps_;
    } else {
      start_accumulating_gemm<__half>(partial, probabilities, columns_of(values));
    }
    wait_for_gemms<0>(partial);
  }

  HEDDLE_DEVICE void scale_rows(const float (&factors)[2]) {
    partial.scale_rows(factors);
    for (int half = 0; half < 2; ++half) carried_factors_[half] *= factors[half];
  }

  /// Leaves the whole sum in `partial`, and returns its unit.
  HEDDLE_DEVICE float finish() {
    if (steps_ > kStepsInRegisters) add_carried();
    return unit_;
  }

 private:
  static constexpr uint32_t kStepsInRegisters = 8;

  HEDDLE_DEVICE void carry() {
    if (steps_ > kStepsInRegisters) add_carried();
    partial.template for_each_part<kPanelColumns>([&](auto& part, int panel) { carried_[panel].write(part); });
    carried_factors_[0] = carried_factors_[1] = 1;
  }

  HEDDLE_DEVICE void add_carried() {
    partial.template for_each_part<kPanelColumns>([&](auto& part, int panel) {
      const AccumulatorPanel::Values earlier = carried_[panel].read();
      part.for_each([&](float& accumulator, int group, int half, int odd) {
        accumulator += earlier.at(group, half, odd) * carried_factors_[half];
      });
    });
  }

  AccumulatorPanel* carried_;
  float carried_factors_[2] = {};
  float unit_ = 1;
  uint32_t steps_ = 0;
};

template <typename C>
class Consumer {
 public:
  HEDDLE_DEVICE Consumer(const Params& params, Stream<C>& stream, int warp)
      : params_(params), stream_(stream), warp_(warp) {}

  HEDDLE_DEVICE void process(const WorkTile& work) {
    const Output output = work.kind == WorkTile::Kind::kSteps ? mainloop(work) : Output{};
    __syncwarp();  // The carried accumulator has been read, so its space may stage the output.
    store_query_rows<C>(output, stream_.scratch[warp_].staging, params_.output, work.sequence, work.head,
                        first_query(work));
  }

 private:
  using Output = Fragment<C::kHeadDim>;
  using Probabilities = sage::Probabilities<C>;

  /// With this gain and threshold, P reaches up to 445, the top of FP8's range.
  static constexpr float kLog2Gain = 6;
  static constexpr float kRescaleThreshold = 1.94;

  /// Returns the warp's rows of the output.
  HEDDLE_DEVICE Output mainloop(const WorkTile& work) {
    const float2 query_scales = quantize_queries(work);
    OnlineSoftmax softmax;
    OutputAccumulator<C> accumulator(stream_.scratch[warp_].carried);
    for (TileFlags flags = 0; (flags & kLast) == 0;) {
      const uint32_t stage = stream_.pipeline.wait(step_count_);
      const auto& step = stream_.steps[stage];
      flags = step.flags;
      const float key_scale = step.scales.keys[Lane().index % 4];
      const int row = warp_ / kWarpgroupWarps * kWarpgroupRows;
      const float scales[2] = {query_scales.x * key_scale, query_scales.y * key_scale};
      const IntegerFragment integer_scores = int8_gemm<C::kHeadDim>(stream_.queries, row, stream_.keys[stage]);
      const auto top = [&](int half) { return static_cast<float>(integer_scores.largest(half)) * scales[half]; };

      // Most steps skip the rescaling, and convert each integer score in the shadow of an exponential.
      Probabilities probabilities;
      if ((flags & (kBoundary | kPartial)) == 0 && softmax.can_skip_rescaling({top(0), top(1)}, kRescaleThreshold)) {
        probabilities = round([&](int group, int half, int odd) {
          return softmax.exponentiate_one(integer_scores.as_float(group, half, odd), half, scales[half], kLog2Gain);
        });
      } else {
        Fragment<kKeys> scores = integer_scores.as_floats();
        const Place<false> place{work.sequence, work.head, first_query(work), step.key, flags};
        apply_rules<C>(scores, params_.scores, place, [](auto...) {});
        softmax.exponentiate_with_new_max(scores, scales, 0, kLog2Gain);
        probabilities = round([&](int group, int half, int odd) { return scores.at(group, half, odd); });
        accumulator.scale_rows({softmax.correction(0), softmax.correction(1)});
      }
      accumulator.add(probabilities, stream_.values[stage], step.scales.values);
      stream_.pipeline.release(step_count_++);
    }
    softmax.finish(accumulator.partial, -kInfinity, accumulator.finish());
    return accumulator.partial;
  }

  /// Puts the warp's queries in shared memory as INT8, which saves a pass over them. Returns what the integer scores of
  /// the lane's two rows are to be multiplied by.
  HEDDLE_DEVICE float2 quantize_queries(const WorkTile& work) {
    using T = typename C::Element;
    constexpr int kChunks = C::kHeadDim / 32;  // Each of a row's four lanes has this many chunks of 8 channels.
    const HeadsView& tensor = params_.query;
    const Lane lane;
    float scales[2];
    sync_warpgroup();  // The last work tile's GEMMs have read its queries.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const T* row =
          tensor.row<T>(work.sequence.batch, work.head, smaller(first_query(work) + lane.row(half), tensor.rows - 1));
      Vector<float, 8> values[kChunks];
      Magnitude magnitude;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int channel = (32 * chunk) + (lane.index % 4 * 8);
        values[chunk] = convert<float>(channel < tensor.columns ? load_vector<T, 8>(row + channel) : Vector<T, 8>{});
        for (const float value : values[chunk].values) magnitude.include(value);
      }
      magnitude.include_lanes(4);
      scales[half] = magnitude.value() * (1 / kLargestInt8);
      const float factor = __fdividef(1, scales[half]);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const auto word = [&](const float* four) {
          return pack_int8(four[0] * factor, four[1] * factor, four[2] * factor, four[3] * factor);
        };
        uint4& target =
            stream_.queries.chunk((warp_ * kFragmentRows) + lane.row(half), (2 * chunk) + (lane.index % 4 / 2));
        reinterpret_cast<uint2*>(&target)[lane.index % 2] = {word(values[chunk].values),
                                                             word(values[chunk].values + 4)};
      }
    }
    fence_shared_for_async_proxy();
    sync_warpgroup();
    return {scales[0] * params_.scores.scale, scales[1] * params_.scores.scale};
  }

  /// Rounds each `probability(group, half, odd)` into operand A of the PV GEMM.
  template <typename Probability>
  HEDDLE_DEVICE static Probabilities round(Probability probability) {
    Probabilities words;
    for_each_pair<kKeys / 2>([&](int group, int half) {
      const float4 four{probability(2 * group, half, 0), probability(2 * group, half, 1),
                        probability((2 * group) + 1, half, 0), probability((2 * group) + 1, half, 1)};
      if constexpr (C::kFp8Values) {
        words.at(group, half) = pack_fp8(four.x, four.y, four.z, four.w);
      } else {
        words.at(2 * group, half) = pack_pair<__half>(four.x, four.y);
        words.at((2 * group) + 1, half) = pack_pair<__half>(four.z, four.w);
      }
    });
    return words;
  }

  HEDDLE_DEVICE void sync_warpgroup() const { named_barrier_sync(1 + (warp_ / kWarpgroupWarps), kWarpgroupSize); }
  [[nodiscard]] HEDDLE_DEVICE int first_query(const WorkTile& work) const {
    return work.start + (warp_ * kFragmentRows);
  }

  const Params& params_;
  Stream<C>& stream_;
  int warp_;
  uint32_t step_count_ = 0;
};

template <typename C>
__global__ void __launch_bounds__(Block::kThreads, 1) sage_forward_kernel(const __grid_constant__ Arguments arguments) {
  auto& stream = shared_storage<Stream<C>>();
  if (thread_index() == 0) stream.init();
  Block::run([&] { stream.produce(arguments); },
             [&](int warp) {
               Consumer<C> consumer(arguments.params, stream, warp);
               stream.work_queue.for_each([&](const WorkTile& work) { consumer.process(work); });
             });
}

}  // namespace

void forward(const Params& params, cudaStream_t stream) {
  const Arguments arguments{params, Walk::schedule(params)};
  with_config(params, [&]<typename C>() {
    launch_persistent<Stream<C>>("sage's forward kernel", sage_forward_kernel<C>, Block::kThreads, arguments, stream);
  });
}

}  // namespace heddle::cuda::attention::sage
