// A team takes a row, as in softmax. Its first pass finds the log-sum-exp, and its second writes the gradient,
// softmax(logits) - one_hot(target).

#include <heddle/cuda/loss/launch.h>
#include <heddle/cuda/softmax/normalizer.cuh>
#include <heddle/cuda/softmax/staged_row.cuh>

namespace heddle::cuda::loss {
namespace {

using softmax::Chunk;
using softmax::kChunk;

/// Returns a chunk of logits under the soft cap, with -inf for padding.
template <bool kCaps>
HEDDLE_DEVICE Chunk<float> scores_of(Chunk<float> logits, const Params& params, int column) {
  if constexpr (kCaps) {
    for (float& logit : logits.values) logit = params.softcap * tanhf(__fdividef(logit, params.softcap));
  }
  if (column + kChunk <= params.classes) return logits;
  for (int i = 0; i < kChunk; ++i) {
    if (column + i >= params.classes) logits.values[i] = -kInfinity;
  }
  return logits;
}

template <typename T, bool kCaps, bool kIsRegular>
__global__ void __launch_bounds__(softmax::kMaxThreads, 2)
    cross_entropy_kernel(const __grid_constant__ Params params, const softmax::Problem problem,
                         const softmax::TeamShape shape) {
  const softmax::Team team(problem, shape, kIsRegular);
  const softmax::StagedRow<T> row(team, params.logits, team.start(), 0);
  row.start_copies();
  const bool exists = team.line() < params.rows;
  const int64_t given = exists ? params.targets[team.line()] : params.ignore_index;
  const bool counts = given != params.ignore_index;
  const int target = counts && given >= 0 && given < params.classes ? static_cast<int>(given) : -1;
  const float scale = params.scale * (exists && params.row_scales != nullptr ? params.row_scales[team.line()] : 1);
  const auto scores = [&](int number, int column) {
    return scores_of<kCaps>(row.read(number, column), params, column);
  };
  softmax::wait_for_staging();

  softmax::Normalizer own;
  team.for_each_chunk(counts ? params.classes : 0, [&](int number, int column) { own.add(scores(number, column)); });
  const softmax::Normalizer all = team.reduce(own);
  const float inverse_sum = __fdividef(1, all.sum);

  team.for_each_chunk(team.columns(), [&](int number, int column) {
    if (column == 0 && target < 0) params.losses[team.line()] = counts ? NAN : 0;
    const bool has_target = target >= column && target < column + kChunk;
    if (!params.differentiates && !has_target) return;
    Chunk<float> gradient{};
    if (counts) {
      const Chunk<float> values = scores(number, column);
      for (int i = 0; i < kChunk; ++i)
        gradient.values[i] = fast_exp(values.values[i] - all.max_or_zero()) * inverse_sum;
      for (int i = 0; has_target && i < kChunk; ++i) {
        if (column + i != target) continue;
        params.losses[team.line()] = logf(all.sum) - (values.values[i] - all.max_or_zero());
        gradient.values[i] -= 1;
      }
      for (int i = 0; i < kChunk; ++i) {
        const float tangent = kCaps ? fmaxf(__fdividef(values.values[i], params.softcap), -1) : 0;
        gradient.values[i] *= scale * (1 - (tangent * tangent));
      }
    }
    if (params.differentiates) team.write(params.logits, column, convert<T>(gradient));
  });
}

}  // namespace

void cross_entropy(const Params& params, cudaStream_t stream) {
  const softmax::Problem problem{.lines = params.rows, .columns = params.columns, .may_cluster = params.may_cluster};
  with_float_type(params.type, [&]<typename T>() {
    const auto shape = softmax::TeamShape::of(problem, sizeof(T));
    with_flag(params.softcap != 0, [&]<bool kCaps>() {
      with_flag(shape.is_regular(params.columns), [&]<bool kIsRegular>() {
        launch("the cross-entropy kernel", cross_entropy_kernel<T, kCaps, kIsRegular>, shape.grid(params.rows), stream,
               params, problem, shape);
      });
    });
  });
}

}  // namespace heddle::cuda::loss
