#pragma once

// The ways to compute attention, and the table that picks among them.

#include <heddle/core/attention/call.h>
#include <heddle/core/attention/result.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace heddle::backends {

/// Why a backend cannot run a call, or nothing when it can.
using Refusal = std::optional<std::string>;

/// Names the first feature that the call uses and `supported` lacks.
Refusal refuse_features(const AttentionCall& call, Features supported);

/// A backend has either a `forward` and `backward` pair or a `compose`. A pair never sees a call without scores.
struct Backend {
  std::string_view name;
  Features features;
  /// Refuses the devices and sizes that it cannot take. It reads no tensor's data, and is null when there are none.
  Refusal (*limits)(const AttentionCall&) = nullptr;
  void (*forward)(const AttentionCall&, const AttentionResult&) = nullptr;
  void (*backward)(const AttentionCall&, const AttentionResult&, const AttentionGradients&) = nullptr;
  /// Computes the result in differentiable ATen.
  AttentionResult (*compose)(const AttentionCall&) = nullptr;
  bool needs_prepass = false;
  bool saves_probabilities = false;
};

std::span<const Backend> all_backends();

/// Throws c10::ValueError for an unknown name.
const Backend& backend_named(std::string_view name);

/// Whether `names` is "auto", a backend's name, or a comma-separated list of those.
bool are_known(std::string_view names);

/// Returns "one of auto, flash, ...", for errors.
std::string known_names();

struct Selection {
  const Backend* backend = nullptr;                              ///< null when all refused
  std::vector<std::pair<std::string, std::string>> passed_over;  ///< names and reasons
};

/// Finds the first of the backends in `call.backend` that can run the call. Throws c10::ValueError, naming `function`,
/// for an unknown name.
Selection select(std::string_view function, const AttentionCall& call);

/// Likewise, but throws c10::ValueError with each backend's reason when none can.
const Backend& require(std::string_view function, const AttentionCall& call);

}  // namespace heddle::backends
