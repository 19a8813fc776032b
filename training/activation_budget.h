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
  /// The most that the saved activations may take on the device. With 0, all that can leave it does.
  int64_t bytes = 0;
  /// Whether what is not recomputed may move to pinned host memory. By default it may on a GPU.
  std::optional<bool> offloads;
  /// Whether attention is recomputed too, before anything is offloaded. Its output is small, and dear to recompute.
  bool recomputes_attention = false;
  /// Whether what cannot be recomputed is offloaded before any GEMM's result is dropped, which is faster while the
  /// copies hide behind the work, and takes more of the host's memory.
  bool prefers_offloading = false;
  /// The MLP and `linear_cross_entropy` run on pieces of tokens whose hidden tensors or logits take about this much.
  int64_t piece_bytes = 512LL << 20;
};

/// The bytes of a forward pass's saved activations that have left the device, by how they come back.
struct ActivationSavings {
  int64_t elementwise = 0;  ///< recomputed by norms, activation functions and casts
  int64_t gemms = 0;        ///< recomputed by GEMMs
  int64_t attention = 0;    ///< recomputed by attention
  int64_t offloaded = 0;    ///< fetched from the host
};

/// Holds what Heddle's modules and functions save for the backward pass to a number of bytes. Beyond that number it
/// drops the activations that are cheapest to recompute, and then offloads the others, and no more than it must. Losses
/// and gradients stay the same up to rounding, dropout included.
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

  /// Puts this thread's forward pass under a budget while it lives. Let it end before the backward pass.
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

  /// What it took to fit the forward pass of the last Guard that has ended.
  [[nodiscard]] const ActivationSavings& savings() const { return savings_; }

 private:
  c10::Device device_;
  ActivationBudgetOptions options_;
  std::shared_ptr<autograd::HostMemory> host_;
  ActivationSavings savings_;
};

}  // namespace heddle
