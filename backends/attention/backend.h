#pragma once

// The ways to compute attention, and the table that picks among them.

#include <heddle/core/attention/call.h>

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace heddle::backends {

/// Why a backend cannot run a call, or nothing when it can.
using Refusal = std::optional<std::string>;

/// For a backend whose softmax sees the scores alone: refuses a soft cap, sinks, the log-sum-exp and packing.
Refusal refuse_extras(const AttentionCall& call);

/// What a differentiable composition of LibTorch's operators returns. `lse` is undefined unless the call asks for it.
struct Composed {
  at::Tensor output;
  at::Tensor lse;
  at::Tensor probabilities;
};

/// Either a `forward` and `backward` pair or a `compose`. A pair never sees a call without scores.
struct Backend {
  std::string_view name;
  Refusal (*refusal)(const AttentionCall&) = nullptr;  ///< reads no tensor's data; null when it takes every call
  void (*forward)(const AttentionCall&, const AttentionResult&) = nullptr;
  void (*backward)(const AttentionCall&, const AttentionResult&, const AttentionGradients&) = nullptr;
  Composed (*compose)(const AttentionCall&) = nullptr;
  bool needs_pre_pass = false;
  bool saves_probabilities = false;
};

bool are_known(std::string_view names);

/// "one of auto, flash, ...", for errors.
std::string known_names();

/// The backends that "auto", a name or a comma-separated list of either stands for, in order. Throws c10::ValueError,
/// naming `function`, for an unknown name.
std::vector<const Backend*> candidates(std::string_view function, std::string_view names);

struct Selection {
  const Backend* backend = nullptr;                              ///< null when all refused
  std::vector<std::pair<std::string, std::string>> passed_over;  ///< names and reasons
};

/// The first of the candidates that can run the call.
Selection select(std::string_view function, const AttentionCall& call, std::string_view names);

/// Likewise, but throws c10::ValueError with each candidate's reason when none can.
const Backend& require(std::string_view function, const AttentionCall& call, std::string_view names);

/// Run a pair. They add what is the same for all: calls without scores, and the gradients of sinks and of a mask
/// that is constant along the keys.
void run_forward(const Backend& backend, const AttentionCall& call, const AttentionResult& result);
void run_backward(const Backend& backend, const AttentionCall& call, const AttentionResult& result,
                  AttentionGradients gradients);

}  // namespace heddle::backends
