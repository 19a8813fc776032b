// A thread takes one head's gates in a few tokens. The arrays are small, so the arithmetic is the precise kind.

#include <heddle/cuda/delta/mixer/launch.h>
#include <heddle/cuda/gemm/strip.cuh>

namespace heddle::cuda::delta {
namespace {

constexpr int kThreads = 256;
constexpr int kBlockTokens = 64;
using Block = gemm::Strip<kThreads, /*kLanes=*/16, /*kVectorSize=*/1>;

HEDDLE_DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
HEDDLE_DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

/// The gates of one head in one token.
template <typename T>
struct Gates {
  HEDDLE_DEVICE Gates(const GateParams& params, int64_t token, int64_t head)
      : index((token * params.heads) + head),
        b_index(index + (token * params.heads)),
        a_index(b_index + params.heads),
        rate(-expf(params.a_log[head])),
        a(load_floats<T, 1>(params.input, a_index).values[0] + params.dt_bias[head]),
        log_decay(rate * softplus(a)),
        beta(sigmoid(load_floats<T, 1>(params.input, b_index).values[0])) {}

  int64_t index;
  int64_t b_index;
  int64_t a_index;
  float rate;
  float a;
  float log_decay;
  float beta;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) gates_kernel(const __grid_constant__ GateParams params) {
  const Block block(params.tokens, params.heads, kBlockTokens);
  for (int64_t token = block.first_row; token < block.end_row; token += Block::kRowsAtOnce) {
    const Gates<T> gates(params, token, block.column);
    params.log_decay[gates.index] = gates.log_decay;
    params.beta[gates.index] = gates.beta;
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    gates_backward_kernel(const __grid_constant__ GateParams params, const __grid_constant__ GateGradients gradients) {
  const Block block(params.tokens, params.heads, kBlockTokens);
  float grad_a_log = 0;
  float grad_dt_bias = 0;
  for (int64_t token = block.first_row; token < block.end_row; token += Block::kRowsAtOnce) {
    const Gates<T> gates(params, token, block.column);
    const float grad_log_decay = gradients.log_decay[gates.index];
    const float grad_a = grad_log_decay * gates.rate * sigmoid(gates.a);
    const float grad_b = gradients.beta[gates.index] * gates.beta * (1 - gates.beta);
    store_floats<T, 1>(gradients.input, gates.a_index, {grad_a});
    store_floats<T, 1>(gradients.input, gates.b_index, {grad_b});
    grad_a_log += grad_log_decay * gates.log_decay;
    grad_dt_bias += grad_a;
  }
  const auto leave = [&](float own, float* sums) {
    if (sums == nullptr) return;
    block.reduce({own}, [&](int64_t head, Vector<float, 1> sum) {
      store_floats<float>(sums, (int64_t{block.part} * params.heads) + head, sum);
    });
  };
  leave(grad_a_log, gradients.a_log_sums);
  leave(grad_dt_bias, gradients.dt_bias_sums);
}

}  // namespace

void forward(const GateParams& params, cudaStream_t stream) {
  with_float_type(params.type, [&]<typename T>() {
    launch("the gates' kernel", gates_kernel<T>, Block::grid(params.tokens, params.heads, kBlockTokens), stream,
           params);
  });
}

int partial_rows(const GateParams& params) { return static_cast<int>(ceil_div<int64_t>(params.tokens, kBlockTokens)); }

void backward(const GateParams& params, const GateGradients& gradients, cudaStream_t stream) {
  with_float_type(params.type, [&]<typename T>() {
    launch("the gates' backward kernel", gates_backward_kernel<T>,
           Block::grid(params.tokens, params.heads, kBlockTokens), stream, params, gradients);
  });
}

}  // namespace heddle::cuda::delta
