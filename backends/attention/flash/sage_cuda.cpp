#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>
#include <heddle/backends/attention/flash/operands_cuda.h>
#include <heddle/backends/attention/flash/sage.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/attention/hopper/sage/launch.h>

#ifdef HEDDLE_WITH_HOPPER
namespace heddle::backends::sage {
namespace {

namespace kernels = cuda::attention::sage;

/// A call's operands, and the vector that is subtracted from each head's keys.
struct SmoothedOperands {
  flash::Operands operands;
  at::Tensor key_means;
  kernels::Params params;

  // The quantized kernels need dense channels, as those of the mma.sync mainloop do.
  SmoothedOperands(const AttentionCall& call, const AttentionResult& result, cudaStream_t stream)
      : operands(flash::Mainloop::kSm80, call, result),
        key_means(operands.key.new_empty({call.key.size(0), call.key.size(1), 1, operands.key.size(3)}, at::kFloat)),
        params{operands.params} {
    if (call.mask.defined() && call.mask.size(1) == 1 && call.mask.size(2) == 1) {
      params.key_mask = heads_view(call.mask);
    }
    params.key_means = heads_view(key_means);
    kernels::estimate_key_means(params, stream);
  }
};

}  // namespace

void forward(Values values, const AttentionCall& call, const AttentionResult& result) {
  const LaunchScope scope(call.query);
  SmoothedOperands smoothed(call, result, scope.stream());
  kernels::Params& params = smoothed.params;
  params.fp8_values = values == Values::kFp8;
  const at::Tensor key_tiles = call.key.new_empty({kernels::key_tile_bytes(params)}, at::kByte);
  const flash::Target output(call, flash::Tokens::kQueries, smoothed.operands.arrangement, result.output,
                             result.output);
  params.key_tiles = address_of(key_tiles);
  params.output = output.view();
  kernels::quantize(params, scope.stream());
  kernels::forward(params, scope.stream());
  output.finish();
}

// Backward recomputes 16-bit scores, and needs the LSE and the output that belong to those. With the quantized ones dS
// would not sum to zero along a row, and dQ would be off by that error times the keys' mean.
void backward(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& gradients) {
  const LaunchScope scope(call.query);
  const at::Tensor means = SmoothedOperands(call, result, scope.stream()).key_means;
  AttentionCall exact = call;
  exact.key = call.key - means.narrow(3, 0, call.key.size(3)).to(call.key.scalar_type());
  // The output is last read before dQ is first written, so they can share their memory.
  const bool shares = gradients.query.defined() && gradients.query.sizes() == result.output.sizes();
  const AttentionResult recomputed{shares ? gradients.query : at::empty_like(result.output),
                                   at::empty_like(result.row_stats)};
  flash::forward(flash::Instructions::kBest, exact, recomputed);
  flash::backward(flash::Instructions::kBest, exact, recomputed, gradients);
}

}  // namespace heddle::backends::sage
#endif
