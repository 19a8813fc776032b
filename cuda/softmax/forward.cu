#include <heddle/cuda/dropout/fragment.cuh>
#include <heddle/cuda/ptx/warp/mask_entry.cuh>
#include <heddle/cuda/softmax/normalizer.cuh>
#include <heddle/cuda/softmax/staged_row.cuh>

namespace heddle::cuda::softmax {
namespace {

/// `Entry` is the type of the mask's entries, or void without a mask.
template <typename Wide, typename T, typename Entry, bool kDropout>
class Row {
 public:
  HEDDLE_DEVICE Row(const ForwardParams& params, const Team& team)
      : params_(params), team_(team), input_(team, params.input, team.start(), 0) {
    input_.start_copies();
    if (!kIsMasked && !kDropout) return;
    const int64_t batch_head = quotient(team.line(), params.rows);
    const int64_t batch = quotient(batch_head, params.heads);
    row_ = static_cast<int>(team.line() - (batch_head * params.rows));
    mask_start_ =
        params.mask.offset(static_cast<int>(batch), static_cast<int>(batch_head - (batch * params.heads)), row_);
    if constexpr (kIsMasked) {
      if (team.is_regular()) staged_mask().start_copies();
    }
    if constexpr (kDropout) bits_ = dropout::Stream(*params.seed, batch_head);
  }

  /// Returns a chunk, scaled and masked.
  [[nodiscard]] HEDDLE_DEVICE Chunk<float> scores(int number, int column) const {
    Chunk<float> scores{};
    if (column < team_.visible()) {
      scores = input_.read(number, column);
      if constexpr (kIsMasked) {
        scale_and_mask(scores, number, column);
      } else {
        for (float& score : scores.values) score *= params_.scale;
      }
    }
    if (team_.is_whole(column) && column + kChunk <= team_.visible()) return scores;
    for (int i = 0; i < kChunk; ++i) {
      if (column + i < 0 || column + i >= team_.visible()) scores.values[i] = -kInfinity;
    }
    return scores;
  }

  HEDDLE_DEVICE void write(const Chunk<float>& outputs, int column) const {
    team_.write(params_.output, column, convert<T>(outputs));
    if constexpr (kDropout) drop(outputs, column);
  }

 private:
  static constexpr bool kIsMasked = !std::is_void_v<Entry>;

  /// Only a regular row has its mask staged in shared memory.
  [[nodiscard]] HEDDLE_DEVICE StagedRow<Entry> staged_mask() const {
    return {team_, params_.mask.data, mask_start_, sizeof(Wide)};
  }

  HEDDLE_DEVICE void scale_and_mask(Chunk<float>& scores, int number, int column) const {
    const Entry* const row = static_cast<const Entry*>(params_.mask.data) + mask_start_;
    const Chunk<Entry> entries =
        team_.is_regular() ? staged_mask().staged(number) : read_mask_entries(params_.mask, row, column);
    Entry lowest = entries.values[0];
    for (int i = 0; i < kChunk; ++i) {
      scores.values[i] = fmaf(scores.values[i], params_.scale, addend(entries.values[i]));
      lowest = lower(lowest, entries.values[i]);
    }
    if (!hides(lowest)) return;
    for (int i = 0; i < kChunk; ++i) {
      if (hides(entries.values[i])) scores.values[i] = -kInfinity;
    }
  }

  [[nodiscard]] HEDDLE_DEVICE Chunk<uint8_t> draw(int column) const {
    Chunk<uint8_t> dropout_mask;
    if (!team_.is_regular() && column % kChunk != 0) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        dropout_mask.values[i] = dropout::keeps(bits_, params_.threshold, row_, column + i);
      }
      return dropout_mask;
    }
    // Neighbours share a Philox call and a comparison.
    const dropout::PairThreshold threshold(params_.threshold);
    const auto mask = [&](int pair) {
      return threshold.mask(dropout::pair_of_draws(bits_, row_, (column & -kChunk) + (2 * pair)));
    };
    const auto four = [&](int pair) { return __byte_perm(mask(pair), mask(pair + 1), 0x6420) & 0x01010101U; };
    const uint2 words{four(0), four(2)};
    memcpy(dropout_mask.values, &words, sizeof(words));
    return dropout_mask;
  }

  HEDDLE_DEVICE void drop(Chunk<float> values, int column) const {
    const Chunk<uint8_t> dropout_mask = draw(column);
    for (int i = 0; i < kChunk; ++i) {
      values.values[i] = dropout_mask.values[i] != 0 ? values.values[i] * params_.keep_scale : 0;
    }
    team_.write(params_.dropped, column, convert<T>(values));
    team_.write(params_.dropout_mask, column, dropout_mask);
  }

  const ForwardParams& params_;
  const Team& team_;
  StagedRow<Wide> input_;
  dropout::Stream bits_;
  int64_t mask_start_ = 0;
  int row_ = 0;
};

template <typename Wide, typename T, typename Entry, bool kDropout, bool kIsRegular>
__global__ void __launch_bounds__(kMaxThreads, 2)
    softmax_forward_kernel(const __grid_constant__ ForwardParams params, const TeamShape shape) {
  const Team team(params, shape, kIsRegular);
  const Row<Wide, T, Entry, kDropout> row(params, team);
  wait_for_staging();

  Normalizer own;
  team.for_each_chunk(team.visible(), [&](int number, int column) { own.add(row.scores(number, column)); });
  const Normalizer all = team.reduce(own);
  const float sum = all.sum == 0 ? 1 : all.sum;
  const float log_sum = logf(sum);
  const float factor = __fdividef(1, sum);

  team.for_each_chunk(team.columns(), [&](int number, int column) {
    Chunk<float> values = row.scores(number, column);
    if (params.log) {
      for (float& value : values.values) value = (value - all.max_or_zero()) - log_sum;
    } else {
      for (float& value : values.values) value = fast_exp(value - all.max_or_zero()) * factor;
    }
    row.write(values, column);
  });
}

/// Calls `body<Entry>(bytes)`.
template <typename T, typename Body>
void with_mask_type(const ForwardParams& params, Body body) {
  if (params.mask.data == nullptr) return body.template operator()<void>(0);
  if (params.mask_type == ElementType::kBool) return body.template operator()<uint8_t>(1);
  if (params.mask_type == ElementType::kFloat32) return body.template operator()<float>(sizeof(float));
  body.template operator()<T>(sizeof(T));
}

/// Returns whether each chunk of the mask, if there is one, takes one aligned load.
bool has_regular_mask(const ForwardParams& params) {
  const HeadsView& mask = params.mask;
  if (mask.data == nullptr) return true;
  return mask.columns == params.columns && mask.column_stride == 1 &&
         reinterpret_cast<uintptr_t>(mask.data) % kAlignment == 0 && mask.row_stride % kChunk == 0 &&
         mask.head_stride % kChunk == 0 && mask.batch_stride % kChunk == 0;
}

}  // namespace

void forward(const ForwardParams& params, cudaStream_t stream) {
  with_types(params, [&]<typename Wide, typename T>() {
    with_mask_type<T>(params, [&]<typename Entry>(int entry_bytes) {
      const TeamShape regular = TeamShape::of(params, sizeof(Wide) + entry_bytes);
      const bool is_regular = regular.is_regular(params.columns) && has_regular_mask(params);
      const TeamShape shape = is_regular ? regular : TeamShape::of(params, sizeof(Wide));
      with_flag(params.dropout_mask != nullptr, [&]<bool kDropout>() {
        with_flag(is_regular, [&]<bool kIsRegular>() {
          launch("softmax's forward kernel", softmax_forward_kernel<Wide, T, Entry, kDropout, kIsRegular>,
                 shape.grid(params.lines), stream, params, shape);
        });
      });
    });
  });
}

}  // namespace heddle::cuda::softmax
