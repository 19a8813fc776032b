// A thread walks along a run of tokens with four channels, and holds the latest inputs in registers. The runs are as
// long as lets all blocks be resident at once, so that few tokens are read twice and few partial sums are left.

#include <heddle/cuda/delta/mixer/launch.h>
#include <heddle/cuda/runtime/portable.h>
#include <heddle/cuda/delta/mixer/elements.cuh>
#include <heddle/cuda/runtime/launch.cuh>

#include <algorithm>
#include <climits>

namespace heddle::cuda::delta {
namespace {

constexpr int kThreads = 128;
constexpr int kChannels = 4;  // Eight would not leave backward the registers to keep enough loads in flight.
constexpr int kForwardBlocksPerSm = 6;
constexpr int kBackwardBlocksPerSm = 4;
constexpr int kLeastRunTokens = 16;
constexpr int kHistory = kConvolutionTaps - 1;

/// A thread loads this many tokens before it uses the first.
template <typename T>
constexpr int kStepTokens = 16 / sizeof(T);

using Floats = Vector<float, kChannels>;
/// A value for each tap, of which the last belongs to the present token.
using ByTap = Floats[kConvolutionTaps];

HEDDLE_HOST_DEVICE int blocks_per_run(const ConvolutionParams& params) {
  return ceil_div(params.channels, kThreads * kChannels);
}

int tokens_per_run(const ConvolutionParams& params, int blocks_per_sm) {
  const int runs = std::max(blocks_per_sm * sm_count() / blocks_per_run(params), 1);
  return std::max(ceil_div(params.tokens, runs), kLeastRunTokens);
}

Grid grid_of(const ConvolutionParams& params, int run_tokens) {
  return {int64_t{ceil_div(params.tokens, run_tokens)} * blocks_per_run(params), kThreads};
}

/// A thread's tokens and channels.
struct Run {
  HEDDLE_DEVICE Run(const ConvolutionParams& params, int run_tokens)
      : number(block_index() / blocks_per_run(params)),
        channel(((block_index() % blocks_per_run(params) * kThreads) + thread_index()) * kChannels),
        first(number * run_tokens),
        end(smaller(first + run_tokens, params.tokens)) {}

  [[nodiscard]] HEDDLE_DEVICE bool owns(int token) const { return first <= token && token < end; }

  /// Loads a step's tokens of a matrix, with zeros from the token `limit` on.
  template <typename T, int kTokens>
  HEDDLE_DEVICE void load(Packed<T, kChannels> (&rows)[kTokens], const void* matrix, int64_t stride, int token,
                          int limit) const {
    const T* const source = static_cast<const T*>(matrix) + (token * stride) + channel;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      rows[i] = {};
      if (token + i < limit) rows[i] = Packed<T, kChannels>::load(source, i * stride);
    }
  }

  int number;
  int channel;
  int first;
  int end;
};

/// Finds the tokens at which sequences start, for one step after another.
class SequenceStarts {
 public:
  HEDDLE_DEVICE SequenceStarts(const ConvolutionParams& params, int token) : params_(params), next_(after(token)) {}

  /// Returns a bit for each of `count` tokens from `token` on.
  HEDDLE_DEVICE uint32_t among(int token, int count) {
    uint32_t bits = 0;
    for (; next_ < token + count; next_ = after(next_)) bits |= 1U << (next_ - token);
    return bits;
  }

 private:
  /// The result is above `token` even if the bounds are out of order.
  [[nodiscard]] HEDDLE_DEVICE int after(int token) const {
    if (params_.cu_seqlens == nullptr) return ((token / params_.length) + 1) * params_.length;
    int start = INT_MAX;
    for (int low = 0, high = params_.sequences + 1; low < high;) {
      const int middle = low + ((high - low) / 2);
      if (const int bound = params_.cu_seqlens[middle]; bound > token) {
        start = bound;
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return start;
  }

  const ConvolutionParams& params_;
  int next_;
};

HEDDLE_DEVICE void shift_in(ByTap& values, const Floats& latest) {
#pragma unroll
  for (int tap = 0; tap < kHistory; ++tap) values[tap] = values[tap + 1];
  values[kHistory] = latest;
}

HEDDLE_DEVICE void add_product(Floats& sum, const Floats& left, const Floats& right) {
#pragma unroll
  for (int i = 0; i < kChannels; ++i) sum.values[i] += left.values[i] * right.values[i];
}

/// The weights, and the inputs that they meet at the present token.
struct Window {
  HEDDLE_DEVICE Window(const ConvolutionParams& params, int channel) {
#pragma unroll
    for (int i = 0; i < kChannels * kConvolutionTaps; ++i) {
      weights[i % kConvolutionTaps].values[i / kConvolutionTaps] =
          params.weight[(int64_t{channel} * kConvolutionTaps) + i];
    }
  }

  /// Moves on to the next token, and returns its convolution.
  HEDDLE_DEVICE Floats advance(const Floats& input, bool starts_sequence) {
    shift_in(inputs, input);
    first_tap = starts_sequence ? kHistory : first_tap - 1;
    Floats sum{};
    for_each_tap([&](int tap) { add_product(sum, weights[tap], inputs[tap]); });
    return sum;
  }

  /// Visits the taps within the token's own sequence. A factor of 0 for the others would let a NaN cross over.
  template <typename Visit>
  HEDDLE_DEVICE void for_each_tap(Visit visit) const {
#pragma unroll
    for (int tap = 0; tap < kConvolutionTaps; ++tap) {
      if (tap == kHistory || tap >= first_tap) visit(tap);
    }
  }

  ByTap weights;
  ByTap inputs = {};
  int first_tap = kConvolutionTaps;
};

template <typename T>
__global__ void __launch_bounds__(kThreads, kForwardBlocksPerSm)
    convolution_kernel(const __grid_constant__ ConvolutionParams params, int run_tokens) {
  const Run run(params, run_tokens);
  if (run.channel >= params.channels) return;
  const int earliest = larger(run.first - kHistory, 0);
  SequenceStarts sequence_starts(params, earliest);
  Window window(params, run.channel);
  for (int token = earliest; token < run.end; token += kStepTokens<T>) {
    Packed<T, kChannels> inputs[kStepTokens<T>];
    run.load(inputs, params.input, params.input_stride, token, run.end);
    const uint32_t starts = sequence_starts.among(token, kStepTokens<T>);
#pragma unroll
    for (int i = 0; i < kStepTokens<T>; ++i) {
      Floats output = window.advance(inputs[i].floats(), (starts >> i & 1U) != 0);
      for (float& value : output.values) value = Silu(value).value;
      if (run.owns(token + i))
        Packed<T, kChannels>::store(params.output, (int64_t{token + i} * params.channels) + run.channel, output);
    }
  }
}

/// An input's gradient is complete three tokens later, so the walk goes on that far past the run.
template <typename T>
__global__ void __launch_bounds__(kThreads, kBackwardBlocksPerSm)
    convolution_backward_kernel(const __grid_constant__ ConvolutionParams params,
                                const __grid_constant__ ConvolutionGradients gradients, int run_tokens) {
  const Run run(params, run_tokens);
  if (run.channel >= params.channels) return;
  const int earliest = larger(run.first - kHistory, 0);
  const int limit = smaller(run.end + kHistory, params.tokens);
  SequenceStarts sequence_starts(params, earliest);
  Window window(params, run.channel);
  ByTap grad_inputs = {};
  ByTap grad_weights = {};
  for (int token = earliest; token < run.end + kHistory; token += kStepTokens<T>) {
    Packed<T, kChannels> inputs[kStepTokens<T>];
    Packed<T, kChannels> grad_outputs[kStepTokens<T>];
    run.load(inputs, params.input, params.input_stride, token, limit);
    run.load(grad_outputs, gradients.output, params.channels, token, limit);
    const uint32_t starts = sequence_starts.among(token, kStepTokens<T>);
#pragma unroll
    for (int i = 0; i < kStepTokens<T>; ++i) {
      const Floats sum = window.advance(inputs[i].floats(), (starts >> i & 1U) != 0);
      Floats grad_sum = grad_outputs[i].floats();
      for (int c = 0; c < kChannels; ++c) grad_sum.values[c] *= Silu(sum.values[c]).derivative;
      shift_in(grad_inputs, {});
      window.for_each_tap([&](int tap) {
        add_product(grad_inputs[tap], grad_sum, window.weights[tap]);
        if (run.owns(token + i)) add_product(grad_weights[tap], grad_sum, window.inputs[tap]);
      });
      if (const int complete = token + i - kHistory; run.owns(complete)) {
        Packed<T, kChannels>::store(gradients.input, (complete * gradients.input_stride) + run.channel, grad_inputs[0]);
      }
    }
  }
  if (gradients.weight_sums == nullptr) return;
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    Vector<float, kConvolutionTaps> taps;
    for (int tap = 0; tap < kConvolutionTaps; ++tap) taps.values[tap] = grad_weights[tap].values[c];
    const int64_t channel = (int64_t{run.number} * params.channels) + run.channel + c;
    store_floats<float>(gradients.weight_sums, channel * kConvolutionTaps, taps);
  }
}

}  // namespace

void forward(const ConvolutionParams& params, cudaStream_t stream) {
  const int run_tokens = tokens_per_run(params, kForwardBlocksPerSm);
  with_float_type(params.type, [&]<typename T>() {
    launch("the causal convolution's kernel", convolution_kernel<T>, grid_of(params, run_tokens), stream, params,
           run_tokens);
  });
}

int partial_rows(const ConvolutionParams& params) {
  return ceil_div(params.tokens, tokens_per_run(params, kBackwardBlocksPerSm));
}

void backward(const ConvolutionParams& params, const ConvolutionGradients& gradients, cudaStream_t stream) {
  const int run_tokens = tokens_per_run(params, kBackwardBlocksPerSm);
  with_float_type(params.type, [&]<typename T>() {
    launch("the causal convolution's backward kernel", convolution_backward_kernel<T>, grid_of(params, run_tokens),
           stream, params, gradients, run_tokens);
  });
}

}  // namespace heddle::cuda::delta
