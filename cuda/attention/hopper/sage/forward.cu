// Quantized attention's forward pass. Its mainloop is that of the 16-bit kernel, with other products and their scales.

#include <heddle/cuda/attention/hopper/sage/stream.cuh>
#include <heddle/cuda/attention/scores.cuh>
#include <heddle/cuda/attention/softmax.cuh>

namespace heddle::cuda::attention::sage {
namespace {

/// A warp's queries in INT8, each row with its own scale. Doing it here saves a pass over them.
template <typename C>
struct Queries {
  ByteFragment<C::kHeadDim> words;
  float scales[2];

  HEDDLE_DEVICE Queries(Tile<kQueries, C::kHeadDim>& tile, int first_row) {
    using T = typename C::Element;
    constexpr int kGroups = C::kHeadDim / 16;
    const Lane lane;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vector<float, 4> values[kGroups];
      Magnitude magnitude;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        values[group] = load_floats<T, 4>(&tile.chunk(first_row + lane.row(half), (2 * group) + (lane.index % 4 / 2)),
                                          lane.index % 2 * 4);
        for (const float value : values[group].values) magnitude.include(value);
      }
      magnitude.include_lanes(4);
      scales[half] = magnitude.value() * (1 / kLargestInt8);
      const float factor = __fdividef(1, scales[half]);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const float* four = values[group].values;
        words.at(group, half) = pack_int8(four[0] * factor, four[1] * factor, four[2] * factor, four[3] * factor);
      }
    }
  }
};

/// The weighted sum of values. Tensor cores add to `partial`, in units of the latest values' scale. In FP8 they cut its
/// low bits at each addition, so every few steps it moves into a sum in shared memory.
template <typename C>
class OutputSum {
 public:
  Fragment<C::kHeadDim> partial{};

  HEDDLE_DEVICE OutputSum(WarpSums* carried, float unit) : carried_(carried), unit_(unit) {}

  /// Readies it for weights after `softmax`'s latest, and values of the scale `unit`.
  HEDDLE_DEVICE void advance(const OnlineSoftmax& softmax, float unit) {
    const bool moves = C::kFp8Values && ++steps_ % kStepsInRegisters == 0;
    if (moves) {
      add_carried(steps_ > kStepsInRegisters);
      partial.template for_each_part<kPanelColumns>([&](auto& part, int panel) { carried_[panel].write(part); });
      carried_factors_[0] = carried_factors_[1] = 1;
    }
    if (!moves && !softmax.has_risen() && unit == unit_) return;
    const float ratio = moves ? 0 : __fdividef(unit_, unit);
    partial.scale_rows({softmax.correction(0) * ratio, softmax.correction(1) * ratio});
    for (int half = 0; half < 2; ++half) carried_factors_[half] *= softmax.correction(half);
    unit_ = unit;
  }

  /// Leaves the whole sum in `partial`.
  HEDDLE_DEVICE void finish() { add_carried(steps_ >= kStepsInRegisters); }

 private:
  static constexpr uint32_t kStepsInRegisters = 8;

  HEDDLE_DEVICE void add_carried(bool has_any) {
    partial.scale(unit_);
    if (!has_any) return;
    partial.template for_each_part<kPanelColumns>([&](auto& part, int panel) {
      WarpSums::Values earlier{};
      carried_[panel].add_to(earlier);
      part.for_each([&](float& sum, int group, int half, int odd) {
        sum += earlier.at(group, half, odd) * carried_factors_[half];
      });
    });
  }

  WarpSums* carried_;
  float carried_factors_[2] = {};
  float unit_;
  uint32_t steps_ = 0;
};

template <typename C>
class Consumer {
 public:
  HEDDLE_DEVICE Consumer(const Params& params, Stream<C>& stream, int warp)
      : params_(params), stream_(stream), warp_(warp), turns_(warp) {}

  HEDDLE_DEVICE void process(const Work& work) {
    OnlineSoftmax softmax;
    Output output = work.kind == Work::Kind::kSteps ? attend(work, softmax) : Output{};
    softmax.finish(output, -kInfinity, 1);
    add_value_means(work, softmax, output);
    store_query_rows<C>(output, stream_.staging[warp_], params_.output, work.sequence, work.head, first_query(work));
  }

 private:
  using Output = Fragment<C::kHeadDim>;
  using Weights = std::conditional_t<C::kFp8Values, ByteFragment<kKeys>, PackedFragment<kKeys>>;

  /// Weights then reach up to 445, the top of FP8's range.
  static constexpr float kLog2Gain = 6;
  static constexpr float kWeightSlack = 1.94;

  /// The mainloop. Step n's softmax runs while step n - 1's weights are multiplied with their values.
  HEDDLE_DEVICE Output attend(const Work& work, OnlineSoftmax& softmax) {
    stream_.query_ring.wait(work.load);
    Queries<C> queries(stream_.queries, warp_ * kFragmentRows);
    stream_.query_ring.release(work.load);
    IntegerFragment products;
    TileFlags flags = 0;
    float value_scale = 0;

    const auto start_scores = [&] {
      start_int8_product<C::kHeadDim>(products, queries.words, stream_.keys[stream_.key_ring.wait(step_count_)]);
    };
    const auto weigh = [&] {
      const auto& step = stream_.steps[stream_.key_ring.stage(step_count_)];
      const Place<false> place{work.sequence, work.head, first_query(work), step.key, step.flags};
      const float scale = params_.scores.scale * step.scales.keys[place.lane.index % 4];
      flags = place.flags;
      value_scale = step.scales.values;
      Fragment<kKeys> scores = finish_int8_product<1>(products);
      stream_.key_ring.release(step_count_);
      apply_rules<C>(scores, params_.scores, place, [](auto...) {});
      softmax.weigh(scores, {scale * queries.scales[0], scale * queries.scales[1]}, 0, kWeightSlack, kLog2Gain);
      return scores;
    };

    start_scores();
    start_nothing();
    Weights weights = round(weigh());
    OutputSum<C> sum(stream_.carried[C::kFp8Values ? warp_ : 0], value_scale);
    while ((flags & kLast) == 0) {
      const uint32_t previous = step_count_++;
      turns_.take([&] {
        start_scores();
        start_output(sum.partial, weights, previous);
      });
      const Fragment<kKeys> scores = weigh();
      finish_products<0>(sum.partial);
      stream_.value_ring.release(previous);
      weights = round(scores);
      sum.advance(softmax, value_scale);
    }
    start_output(sum.partial, weights, step_count_);
    finish_products<0>(sum.partial);
    stream_.value_ring.release(step_count_++);
    sum.finish();
    return sum.partial;
  }

  HEDDLE_DEVICE void add_value_means(const Work& work, const OnlineSoftmax& softmax, Output& output) const {
    const HeadsView& means = params_.value_means;
    const float* const first = means.row<float>(work.sequence.batch, work.key_head, 0) + Lane().column(0, 0);
    for_each_pair<C::kHeadDim>([&](int group, int half) {
      const float2 pair = __ldg(reinterpret_cast<const float2*>(first + smaller(8 * group, means.columns - 8)));
      if (!softmax.has_weights(half)) return;
      output.at(group, half, 0) += pair.x;
      output.at(group, half, 1) += pair.y;
    });
  }

  HEDDLE_DEVICE void start_output(Output& sum, Weights& weights, uint32_t number) {
    const auto& values = stream_.values[stream_.value_ring.wait(number)];
    if constexpr (C::kFp8Values) {
      start_fp8_accumulating(sum, weights, values);
    } else {
      start_accumulating<__half>(sum, weights, columns_of(values));
    }
  }

  HEDDLE_DEVICE static Weights round(const Fragment<kKeys>& weights) {
    if constexpr (C::kFp8Values) {
      Weights words;
      for_each_pair<kKeys / 2>([&](int group, int half) {
        words.at(group, half) = pack_fp8(weights.at(2 * group, half, 0), weights.at(2 * group, half, 1),
                                         weights.at((2 * group) + 1, half, 0), weights.at((2 * group) + 1, half, 1));
      });
      return words;
    } else {
      return pack<__half>(weights);
    }
  }

  [[nodiscard]] HEDDLE_DEVICE int first_query(const Work& work) const { return work.start + (warp_ * kFragmentRows); }

  const Params& params_;
  Stream<C>& stream_;
  int warp_;
  Turns<2> turns_;
  uint32_t step_count_ = 0;
};

template <typename C>
__global__ void __launch_bounds__(Roles<2>::kThreads, 1) sage_kernel(const __grid_constant__ Arguments arguments) {
  auto& stream = shared_storage<Stream<C>>();
  if (thread_index() == 0) stream.init();
  Roles<2>::run([&] { stream.produce(arguments); },
                [&](int warp) {
                  Consumer<C> consumer(arguments.params, stream, warp);
                  stream.works.for_each([&](const Work& work) { consumer.process(work); });
                });
}

}  // namespace

void forward(const Params& params, cudaStream_t stream) {
  const Geometry& geometry = params.geometry;
  const int64_t key_bytes = key_tile_bytes(params) / geometry.sequences / geometry.heads;
  const Arguments arguments{tensor_map(params.query, kQueries), params,
                            Schedule::of(geometry.sequences * geometry.heads, ceil_div(geometry.max_queries, kQueries),
                                         key_bytes, params.has_uneven_tiles())};
  with_config(params, [&]<typename C>() {
    launch_persistent<Stream<C>>("sage's forward kernel", sage_kernel<C>, Roles<2>::kThreads, arguments, stream);
  });
}

}  // namespace heddle::cuda::attention::sage
