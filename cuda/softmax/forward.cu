#include <heddle/cuda/softmax/team.cuh>
#include <heddle/cuda/warp/mask_entry.cuh>

namespace heddle::cuda::softmax {
namespace {

/// The sum of exp(score - largest) over some scores.
struct Normalizer {
  float largest = -kInfinity;
  float sum = 0;

  [[nodiscard]] HEDDLE_DEVICE float base() const { return largest == -kInfinity ? 0 : largest; }

  HEDDLE_DEVICE void raise(float candidate) {
    const float previous = largest;
    largest = fmaxf(previous, candidate);
    sum *= fast_exp(previous - base());
  }

  [[nodiscard]] HEDDLE_DEVICE Normalizer over_lanes(int lanes) const {
    Normalizer all = *this;
    all.raise(max_over_lanes(largest, lanes));
    all.sum = sum_over_lanes(all.sum, lanes);
    return all;
  }
};

HEDDLE_DEVICE float largest_of(const Chunk<float>& scores) {
  float largest = -kInfinity;
  for (const float score : scores.values) largest = fmaxf(largest, score);
  return largest;
}

template <typename Wide, typename T, bool kDropout>
class Row {
 public:
  HEDDLE_DEVICE Row(const ForwardParams& params, const Team& team) : params_(params), team_(team) {
    if (params.mask.data == nullptr && !kDropout) return;
    matrix_ = team.line() / params.rows;
    row_ = static_cast<int>(team.line() - (matrix_ * params.rows));
  }

  /// Scales and masks the chunks from this thread's chunk `first`. All reads start before any is used.
  template <int kCount>
  HEDDLE_DEVICE void read_scores(Chunk<float> (&scores)[kCount], int first) const {
    PackedChunk<Wide> inputs[kCount];
#pragma unroll
    for (int n = 0; n < kCount; ++n) inputs[n] = team_.read<Wide>(params_.input, team_.column(first + n));
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const int column = team_.column(first + n);
      for (int i = 0; i < kChunk; ++i) scores[n].values[i] = inputs[n][i] * params_.scale;
      if (column >= 0 && column + kChunk <= team_.visible()) continue;
      for (int i = 0; i < kChunk; ++i) {
        if (column + i < 0 || column + i >= team_.visible()) scores[n].values[i] = -kInfinity;
      }
    }
    if (params_.mask.data == nullptr) return;
    if (params_.mask_type == ElementType::kBool) return apply_mask<uint8_t>(scores, first);
    params_.mask_type == ElementType::kFloat32 ? apply_mask<float>(scores, first) : apply_mask<T>(scores, first);
  }

  /// Writes the results for the scores of one chunk.
  HEDDLE_DEVICE void write(Chunk<float> values, int column, const Normalizer& all) const {
    if (column >= team_.columns()) return;
    if (params_.log) {
      const float log_sum = all.sum == 0 ? 0 : logf(all.sum);
      for (float& value : values.values) value = (value - all.base()) - log_sum;
    } else {
      const float factor = all.sum == 0 ? 0 : __frcp_rn(all.sum);
      for (float& value : values.values) value = fast_exp(value - all.base()) * factor;
    }
    team_.write(params_.output, column, convert<T>(values));
    if constexpr (kDropout) drop(values, column);
  }

 private:
  template <typename Entry, int kCount>
  HEDDLE_DEVICE void apply_mask(Chunk<float> (&scores)[kCount], int first) const {
    const auto batch = static_cast<int>(matrix_ / params_.heads);
    const auto* const line = params_.mask.row<const Entry>(batch, static_cast<int>(matrix_ - (int64_t{batch} * params_.heads)), row_);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const int column = team_.column(first + n);
      if (column >= team_.visible()) continue;
      const Chunk<Entry> entries = read_mask_entries(params_.mask, line, column);
      for (int i = 0; i < kChunk; ++i) {
        float& score = scores[n].values[i];
        score = hides(entries.values[i]) || score == -kInfinity ? -kInfinity : score + addend(entries.values[i]);
      }
    }
  }

  HEDDLE_DEVICE void drop(Chunk<float> values, int column) const {
    const dropout::Stream stream(*params_.seed, matrix_);
    Chunk<uint8_t> keeps;
    const auto decide = [&](uint32_t first) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) keeps.values[i] = dropout::keeps(stream, params_.threshold, row_, first + i);
    };
    // Told of the alignment, the compiler shares each Philox call between two neighbours.
    column % kChunk == 0 ? decide(column & -kChunk) : decide(column);
    for (int i = 0; i < kChunk; ++i) values.values[i] = keeps.values[i] != 0 ? values.values[i] * params_.keep_scale : 0;
    team_.write(params_.dropped, column, convert<T>(values));
    team_.write(params_.keeps, column, keeps);
  }

  const ForwardParams& params_;
  const Team& team_;
  int64_t matrix_ = 0;
  int row_ = 0;
};

template <typename Wide, typename T, bool kDropout>
__global__ void __launch_bounds__(kMaxThreads, kDropout ? 1 : 2)
    softmax_forward_kernel(const __grid_constant__ ForwardParams params, const TeamShape shape) {
  constexpr int kHeld = kHeldChunks<Wide>;
  const Team team(params, shape);
  const Row<Wide, T, kDropout> row(params, team);
  const auto for_each_later_chunk = [&](auto visit) {
    for (int number = kHeld; team.column(number) < team.columns(); ++number) {
      Chunk<float> scores[1];
      row.read_scores(scores, number);
      visit(scores[0], team.column(number));
    }
  };

  Normalizer own;
  const auto add = [&](const Chunk<float>& scores) {
    for (const float score : scores.values) own.sum += fast_exp(score - own.base());
  };
  for_each_later_chunk([&](const Chunk<float>& scores, int) {
    own.raise(largest_of(scores));
    add(scores);
  });
  Chunk<float> held[kHeld];
  row.read_scores(held, 0);
  float largest = -kInfinity;
  for (const Chunk<float>& scores : held) largest = fmaxf(largest, largest_of(scores));
  own.raise(largest);
  for (const Chunk<float>& scores : held) add(scores);

  const Normalizer all = team.reduce(own);
#pragma unroll
  for (int number = 0; number < kHeld; ++number) row.write(held[number], team.column(number), all);
  for_each_later_chunk([&](const Chunk<float>& scores, int column) { row.write(scores, column, all); });
  team.leave();
}

}  // namespace

void forward(const ForwardParams& params, cudaStream_t stream) {
  with_types(params, [&]<typename Wide, typename T>() {
    const TeamShape shape = TeamShape::of(params.columns, kHeldChunks<Wide>);
    with_flag(params.keeps != nullptr, [&]<bool kDropout>() {
      launch("softmax's forward kernel", softmax_forward_kernel<Wide, T, kDropout>, shape.grid(params.lines), stream, params, shape);
    });
  });
}

}  // namespace heddle::cuda::softmax
