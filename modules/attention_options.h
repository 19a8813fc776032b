#pragma once

#include <heddle/autograd/attention_options.h>
#include <heddle/core/api.h>

namespace heddle {

namespace modules {
/// Returns 1 - `keep_prob`. Throws c10::ValueError, which names the module's `type`, unless it is in (0, 1].
HEDDLE_API double dropout_from_keep_prob(const char* type, double keep_prob);

/// In YAML, `{}` turns an optional feature on with its defaults, but in C++ it means std::nullopt. A deleted setter
/// that takes this type keeps `.rotary({})` from compiling: write `.rotary(RotaryOptions())` or
/// `.rotary(std::nullopt)`.
enum class EmptyBraces : uint8_t {};
}  // namespace modules

/// The options of every attention module. SharedOptions describes them.
template <typename Self>
class ModuleOptions : public ScoreOptions<Self> {  // NOLINT(bugprone-crtp-constructor-accessibility): as its base
 public:
  HEDDLE_ARG(bool, causal, this->shared().is_causal)
  /// The probability of dropping an attention weight, in training mode.
  HEDDLE_ARG(double, dropout, this->shared().dropout_p)

  /// Sets `dropout` to 1 - `probability`, which is in (0, 1].
  Self& keep_prob(double probability) { return dropout(modules::dropout_from_keep_prob(Self::kType, probability)); }
};

}  // namespace heddle
