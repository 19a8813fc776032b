#pragma once

#include <heddle/backends/gemm/float8.h>
#include <heddle/backends/runtime/operation.h>

namespace heddle::backends {

/// LayerNorm or RMSNorm over the last axis.
struct Norm : GpuOperation<Norm> {
  struct Inputs {
    at::Tensor input;   ///< [..., E]
    at::Tensor weight;  ///< optional, of any float type: [E], or [B or 1, 1, ..., E] with a row for each sample
    at::Tensor bias;    ///< as `weight`

    HEDDLE_FIELDS(input, weight, bias)
  };

  struct Settings {
    double epsilon = 0;
    bool subtracts_mean = true;                  ///< false in RMSNorm
    double weight_offset = 0;                    ///< is added to the weight, and stands alone without one
    std::optional<at::ScalarType> rounded_type;  ///< asks for `rounded_output`
    bool is_only_rounded = false;                ///< leaves out `output`
    /// The forms of a `rounded_output` in bfloat16. Without floats it may be a stand-in, which takes the gradient.
    gemm::Forms forms;

    HEDDLE_FIELDS(epsilon, subtracts_mean, weight_offset, rounded_type, is_only_rounded, forms)

    /// Asks for the forms that a linear layer reads.
    void ask_for(const gemm::Forms& wanted) {
      forms = wanted;
      if (wanted.plain) rounded_type = at::kBFloat16;
    }
  };

  struct Outputs {
    at::Tensor output;
    at::Tensor rounded_output;  ///< a copy in the type that autocast gives the next GEMM
    at::Tensor stats;           ///< float32 [rows, 3], which only the kernels use: each row's RowStats
    gemm::Float8Copies float8;  ///< of `rounded_output`, as [rows, E]

    HEDDLE_FIELDS(output, rounded_output, stats, float8)
  };

  struct Call : Inputs, Settings {};

  static Outputs compose(const Call& call);
  static Inputs compose_backward(const Call& call, const Outputs& outputs, const Outputs& incoming,
                                 const Inputs& wanted);

  static Outputs empty_outputs(const Call& call);
  static void forget_unread(Inputs& /*inputs*/, Outputs& outputs) { outputs = {.stats = outputs.stats}; }

  static bool suits_kernels(const Call& call);
  static void forward_cuda(const Call& call, const Outputs& outputs);
  static void backward_cuda(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients);

 private:
  /// Adds up the gradients of the output and of its copy.
  static at::Tensor total(const Outputs& incoming);
};

}  // namespace heddle::backends
