#include <heddle/cuda/attention/launch.h>
#include <heddle/cuda/attention/expressions/compiled.cuh>
#include <heddle/cuda/attention/expressions/keep_summary.cuh>

namespace heddle::cuda::attention {

void summarize_keep(const ForwardParams& params, cudaStream_t stream) {
  const auto kernel = with_expressions<Generated>(params, summarize_keep_kernel<Generated>,
                                                  "expressions/keep_summary.cuh", "summarize_keep_kernel");
  const Geometry& geometry = params.geometry;
  const KeepSummary& summary = params.scores.expressions.keep;
  const int64_t blocks = int64_t{summary.is_by_sequence ? geometry.sequences : 1} *
                         (summary.head_stride != 0 ? geometry.heads : 1) * ceil_div(geometry.max_queries, kMaskTile) *
                         keep_summary_parts(geometry);
  launch("attention's keep summary kernel", kernel, {.blocks = blocks, .threads = kKeepSummaryWarps * kWarpSize},
         stream, params);
}

}  // namespace heddle::cuda::attention
