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

template <typename C>
using Weights = std::conditional_t<C::kFp8Values, ByteFragment<kKeys>, PackedFragment<kKeys>>;

/// The weighted sum of values. Tensor cores add to `partial`, in units of the latest values' scale. In FP8 they cut its
/// low bits at each addition, so every few steps it moves into a sum in shared memory.
template <typename C>
class OutputSum {
 public:
  Fragment<C::kHeadDim> partial{};

  HEDDLE_DEVICE OutputSum(WarpSums* carried, float unit) : carried_(carried), unit_(unit) {}

  HEDDLE_DEVICE void start_adding(Weights<C>& weights, const typename C::Values& values) {
    if constexpr (C::kFp8Values) {
      start_fp8_product(partial, weights, values, /*adds=*/steps_ % kStepsInRegisters != 0);
    } else {
      start_accumulating<__half>(partial, weights, columns_of(values));
    }
  }

  /// Readies it for weights after `softmax`'s latest, and values of the scale `unit`.
  HEDDLE_DEVICE void advance(const OnlineSoftmax& softmax, float unit) {
    if (C::kFp8Values && ++steps_ % kStepsInRegisters == 0) {
      if (steps_ > kStepsInRegisters) add_carried();
      partial.template for_each_part<kPanelColumns>([&](auto& part, int panel) { carried_[panel].write(part); });
      carried_factors_[0] = carried_factors_[1] = 1;
    }
    if (!softmax.has_risen() && unit == unit_) return;
    const float ratio = __fdividef(unit_, unit);
    const float factors[2] = {softmax.correction(0) * ratio, softmax.correction(1) * ratio};
    partial.scale_rows(factors);
    for (int half = 0; half < 2; ++half) carried_factors_[half] *= factors[half];
    unit_ = unit;
  }

  /// Leaves the whole sum in `partial`, and returns its unit.
  HEDDLE_DEVICE float finish() {
    if (steps_ >= kStepsInRegisters) add_carried();
    return unit_;
  }

 private:
  static constexpr uint32_t kStepsInRegisters = 8;

  HEDDLE_DEVICE void add_carried() {
    partial.template for_each_part<kPanelColumns>([&](auto& part, int panel) {
      const WarpSums::Values earlier = carried_[panel].read();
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
      : params_(params), stream_(stream), warp_(warp) {}

  HEDDLE_DEVICE void process(const Work& work) {
    const Output output = work.kind == Work::Kind::kSteps ? attend(work) : Output{};
    __syncwarp();  // The carried sums are read, and their space may stage the output.
    store_query_rows<C>(output, stream_.scratch[warp_].staging, params_.output, work.sequence, work.head,
                        first_query(work));
  }

 private:
  using Output = Fragment<C::kHeadDim>;
  using Weights = sage::Weights<C>;

  /// Weights then reach up to 445, the top of FP8's range.
  static constexpr float kLog2Gain = 6;
  static constexpr float kWeightSlack = 1.94;

  /// What a lane needs of the producer's announcement.
  struct Step {
    int key;
    TileFlags flags;
    float scales[2];  ///< of the integer products, by row
    float value_scale;
  };

  /// The mainloop. Step n's softmax runs while step n - 1's weights are multiplied with their values.
  HEDDLE_DEVICE Output attend(const Work& work) {
    stream_.query_ring.wait(work.load);
    Queries<C> queries(stream_.queries, warp_ * kFragmentRows);
    stream_.query_ring.release(work.load);
    OnlineSoftmax softmax;
    IntegerFragment products;

    Step step = start_scores(products, queries);
    finish_int8_product<0>(products);
    stream_.key_ring.release(step_count_);
    Weights weights = unswap(weigh(work, step, products, softmax));
    OutputSum<C> sum(stream_.scratch[warp_].carried, step.value_scale);

    while ((step.flags & kLast) == 0) {
      const uint32_t previous = step_count_++;
      step = start_scores(products, queries);
      sum.start_adding(weights, stream_.values[stream_.value_ring.wait(previous)]);
      finish_int8_product<1>(products);
      stream_.key_ring.release(step_count_);
      Weights next;
      if (!try_weighing(step, products, softmax, next)) next = weigh(work, step, products, softmax);
      finish_products<0>(sum.partial, weights);
      stream_.value_ring.release(previous);
      weights = unswap(next);
      sum.advance(softmax, step.value_scale);
    }

    sum.start_adding(weights, stream_.values[stream_.value_ring.wait(step_count_)]);
    finish_products<0>(sum.partial);
    stream_.value_ring.release(step_count_++);
    softmax.finish(sum.partial, -kInfinity, sum.finish());
    return sum.partial;
  }

  HEDDLE_DEVICE Step start_scores(IntegerFragment& products, Queries<C>& queries) {
    const int quarter = Lane().index % 4;
    const uint32_t stage = stream_.key_ring.wait(step_count_);
    const auto& step = stream_.steps[stage];
    const float scale = params_.scores.scale * step.scales.keys[quarter];
    const Step own{step.key, step.flags, {scale * queries.scales[0], scale * queries.scales[1]}, step.scales.values};
    start_int8_product<C::kHeadDim>(products, queries.words, stream_.keys[stage]);
    return own;
  }

  /// The quick way, which serves most steps.
  HEDDLE_DEVICE static bool try_weighing(const Step& step, const IntegerFragment& products, OnlineSoftmax& softmax,
                                         Weights& weights) {
    if ((step.flags & (kEdge | kHoles)) != 0) return false;
    return softmax.try_weighing<kKeys>(
        [&](int group, int half, int odd) { return products.as_float(group, half, odd); }, step.scales, kLog2Gain,
        kLargestFp8, [&](int group, int half, float4 four) { round(weights, group, half, four); });
  }

  HEDDLE_DEVICE Weights weigh(const Work& work, const Step& step, const IntegerFragment& products,
                              OnlineSoftmax& softmax) const {
    Fragment<kKeys> scores = products.as_floats();
    const Place<false> place{work.sequence, work.head, first_query(work), step.key, step.flags};
    apply_rules<C>(scores, params_.scores, place, [](auto...) {});
    softmax.weigh(scores, step.scales, 0, kWeightSlack, kLog2Gain);
    Weights weights;
    for_each_pair<kKeys / 2>([&](int group, int half) {
      round(weights, group, half,
            {scores.at(2 * group, half, 0), scores.at(2 * group, half, 1), scores.at((2 * group) + 1, half, 0),
             scores.at((2 * group) + 1, half, 1)});
    });
    return weights;
  }

  /// Rounds a lane's four weights among the `group`-th 16 keys, with the halves of each word swapped.
  HEDDLE_DEVICE static void round(Weights& weights, int group, int half, float4 four) {
    if constexpr (C::kFp8Values) {
      weights.at(group, half) = pack_fp8(four.z, four.w, four.x, four.y);
    } else {
      weights.at(2 * group, half) = pack_pair<__half>(four.y, four.x);
      weights.at((2 * group) + 1, half) = pack_pair<__half>(four.w, four.z);
    }
  }

  /// Given a plain copy, ptxas would round into the registers that the running product reads, and so wait for it.
  HEDDLE_DEVICE static Weights unswap(Weights weights) {
#pragma unroll
    for (uint32_t& word : weights.pairs) word = __byte_perm(word, 0, 0x1032);
    return weights;
  }

  [[nodiscard]] HEDDLE_DEVICE int first_query(const Work& work) const { return work.start + (warp_ * kFragmentRows); }

  const Params& params_;
  Stream<C>& stream_;
  int warp_;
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
  const Arguments arguments{tensor_map(params.query, kQueries), params, Walk::schedule(params)};
  with_config(params, [&]<typename C>() {
    launch_persistent<Stream<C>>("sage's forward kernel", sage_kernel<C>, Roles<2>::kThreads, arguments, stream);
  });
}

}  // namespace heddle::cuda::attention::sage
