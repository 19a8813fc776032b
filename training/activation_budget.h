#pragma once

#include <c10/core/Device.h>
#include <heddle/core/api.h>

#include <cstdint>
#include <memory>
#include <optional>

namespace heddle {

namespace autograd {
class HostMemory;
class Ledger;
}  // namespace autograd

struct ActivationBudgetOptions {
  /// The most device memory that the saved activations may take. A value of 0 evicts as many as possible.
  int64_t bytes = 0;
  /// Whether activations that are not recomputed may be offloaded to pinned host memory. The default is true on a GPU.
  std::optional<bool> offloads;
  /// Whether attention is recomputed too, before anything is offloaded. Its output is small, and expensive to
  /// recompute.
  bool recomputes_attention = false;
  /// Whether to offload the activations that cannot be recomputed before dropping any GEMM's output. That is faster as
  /// long as the copies overlap with computation, and takes more host memory.
  bool prefers_offloading = false;
  /// The MLP and `linear_cross_entropy` process the tokens in chunks whose hidden tensors or logits take about this
  /// many bytes.
  int64_t piece_bytes = 512LL << 20;
};

/// The bytes of a forward pass's saved activations that were evicted from the device, by how backward restores them.
struct ActivationSavings {
  int64_t elementwise = 0;  ///< recomputed by norms, activation functions and casts
  int64_t gemms = 0;        ///< recomputed by GEMMs
  int64_t attention = 0;    ///< recomputed by attention
  int64_t offloaded = 0;    ///< fetched from the host
};

/// Limits the memory of the activations that Heddle's modules and functions save for the backward pass. Above the
/// limit, it drops those that are cheapest to recompute, and then offloads others to the host, only until the rest fit.
/// Losses and gradients stay the same up to rounding, dropout included.
///
///   ActivationBudget budget(torch::kCUDA, {.bytes = 4LL << 30});
///   const auto loss_of = [&](const Tensor& tokens) {
///     const ActivationBudget::Guard guard(budget);
///     return model->loss(tokens);
///   };
///
/// What LibTorch's own operators save is not counted. The budget owns the pinned memory, so use one for all steps, and
/// let it outlive any CUDA graph that was captured under it. There is no second derivative.
class HEDDLE_API ActivationBudget {
 public:
  /// Throws c10::ValueError unless `device` is the CPU or a GPU, `bytes` is at least 0, and `piece_bytes` is positive.
  ActivationBudget(c10::Device device, const ActivationBudgetOptions& options);

  /// Applies a budget to this thread's forward pass, within the guard's scope. End the scope before the backward pass.
  class HEDDLE_API Guard {
   public:
    explicit Guard(ActivationBudget& budget);
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    ~Guard();

   private:
    ActivationBudget& budget_;
    std::shared_ptr<autograd::Ledger> ledger_;
    autograd::Ledger* outer_;
  };

  /// Returns how much was recomputed and offloaded for the forward pass of the last Guard that has ended.
  [[nodiscard]] const ActivationSavings& savings() const { return savings_; }

 private:
  c10::Device device_;
  ActivationBudgetOptions options_;
  std::shared_ptr<autograd::HostMemory> host_;
  ActivationSavings savings_;
};

}  // namespace heddle
