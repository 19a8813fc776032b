#pragma once

#include <heddle/backends/runtime/operation.h>

namespace heddle::backends {

/// The gated delta rule. Its composition takes chunks of tokens as the kernels do, so both need linear memory.
struct DeltaRule : GpuOperation<DeltaRule> {
  static constexpr double kNormEpsilon = 1e-6;

  /// The gates and the state are in the accumulation type.
  struct Inputs {
    at::Tensor query;          ///< [B, Hk, S, Dk]
    at::Tensor key;            ///< [B, Hk, S, Dk]
    at::Tensor value;          ///< [B, Hv, S, Dv]
    at::Tensor log_decay;      ///< [B, Hv, S]
    at::Tensor beta;           ///< [B, Hv, S]
    at::Tensor initial_state;  ///< [sequences, Hv, Dk, Dv]

    HEDDLE_FIELDS(query, key, value, log_decay, beta, initial_state)
  };

  struct Settings {
    std::optional<double> scale;
    bool normalize = true;
    at::Tensor cu_seqlens;  ///< int32, contiguous

    HEDDLE_FIELDS(scale, normalize, cu_seqlens)
  };

  struct Outputs {
    at::Tensor output;       ///< [B, H, S, D], laid out in memory as [B, S, H, D]
    at::Tensor final_state;  ///< Inside another operation it may be left out, or be the initial state's own tensor.
    at::Tensor records;      ///< what the kernels save of each chunk

    HEDDLE_FIELDS(output, final_state, records)
  };

  struct Call : Inputs, Settings {
    [[nodiscard]] c10::SymInt sequences() const;
    [[nodiscard]] std::vector<c10::SymInt> state_sizes() const;
    [[nodiscard]] double query_scale() const;
    /// The kernels divide by the lengths of Q and K in their other operands, where float16 would overflow for short
    /// ones. In that type, Q and K are therefore normalized first.
    [[nodiscard]] bool normalizes_ahead() const { return normalize && key.scalar_type() == at::kHalf; }
  };

  static Outputs compose(const Call& call);
  static Inputs compose_backward(const Call& call, const Outputs& outputs, const Outputs& incoming,
                                 const Inputs& wanted);

  static Outputs empty_outputs(const Call& call);
  static at::Tensor empty_records(const Call& call);
  static Inputs empty_gradients(const Inputs& wanted, const Outputs& incoming);
  static void forget_unread(Inputs& /*inputs*/, Outputs& outputs) { outputs = {.records = outputs.records}; }
  static int64_t workspace_bytes(const Call& call, bool is_backward);

  static bool suits_kernels(const Call& call);
  static void forward_cuda(const Call& call, const Outputs& outputs);
  static void backward_cuda(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients);
};

}  // namespace heddle::backends
