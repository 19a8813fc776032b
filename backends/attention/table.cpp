#include <heddle/backends/attention/aten/chunked.h>
#include <heddle/backends/attention/aten/materialized.h>
#include <heddle/backends/attention/aten/reference.h>
#include <heddle/backends/attention/aten/sdpa.h>
#include <heddle/backends/attention/backend.h>
#include <heddle/backends/attention/cpu/tiled.h>
#include <heddle/backends/attention/flash/flash.h>
#include <heddle/backends/attention/flash/sage.h>
#include <heddle/backends/runtime/kernels.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <set>

namespace heddle::backends {
namespace {

using enum Feature;

// The formula in aten/scores.h applies these to the scores.
constexpr Features kScoreTerms{kBand, kKeyLengths, kBoolMask, kFloatMask, kMaskGradient, kAlibi, kLayout};
constexpr Features kAroundASoftmax = kScoreTerms | Features{kFloat32, kFloat64, kGroupedHeads, kDropout};
constexpr Features kWholeFormula = kAroundASoftmax | Features{kSoftcap, kSinks, kLse, kPacking, kOrigin, kExpressions};

template <sdpa::Kernel kKernel>
constexpr Backend sdpa_backend(std::string_view name) {
  return {.name = name,
          .features = kAroundASoftmax,
          .limits = [](const AttentionCall& call) { return sdpa::limits(call, kKernel); },
          .compose = [](const AttentionCall& call) { return sdpa::compose(call, kKernel); }};
}

template <flash::Instructions kInstructions>
constexpr Backend flash_backend(std::string_view name) {
  Backend backend{.name = name,
                  .features = flash::kFeatures,
                  .limits = [](const AttentionCall& call) { return flash::limits(kInstructions, call); },
                  .needs_prepass = true};
  if constexpr (kWithCuda) {
    backend.forward = [](const AttentionCall& call, const AttentionResult& result) {
      flash::forward(kInstructions, call, result);
    };
    backend.backward = [](const AttentionCall& call, const AttentionResult& result,
                          const AttentionGradients& gradients) {
      flash::backward(kInstructions, call, result, gradients);
    };
  }
  return backend;
}

template <sage::Values kValues>
constexpr Backend sage_backend(std::string_view name) {
  Backend backend{.name = name, .features = sage::kFeatures, .limits = sage::limits, .needs_prepass = true};
#ifdef HEDDLE_WITH_HOPPER
  backend.forward = [](const AttentionCall& call, const AttentionResult& result) {
    sage::forward(kValues, call, result);
  };
  backend.backward = sage::backward;
#endif
  return backend;
}

constexpr std::array kBackends{
    flash_backend<flash::Instructions::kBest>("flash"),
    flash_backend<flash::Instructions::kSm80>("flash_sm80"),
    Backend{.name = "tiled",
            .features = tiled::kFeatures,
            .limits = tiled::limits,
            .forward = tiled::forward,
            .backward = tiled::backward},
    Backend{.name = "materialized",
            .features = kAroundASoftmax,
            .forward = materialized::forward,
            .backward = materialized::backward,
            .saves_probabilities = true},
    Backend{.name = "chunked", .features = kWholeFormula, .forward = chunked::forward, .backward = chunked::backward},
    sage_backend<sage::Values::kFp8>("sage"),
    sage_backend<sage::Values::kFloat16>("sage_fp16"),
    Backend{.name = "reference", .features = kWholeFormula, .compose = reference::compose},
    sdpa_backend<sdpa::Kernel::kAny>("sdpa"),
    sdpa_backend<sdpa::Kernel::kCudnn>("sdpa_cudnn"),
    sdpa_backend<sdpa::Kernel::kFlash>("sdpa_flash"),
    sdpa_backend<sdpa::Kernel::kEfficient>("sdpa_efficient"),
};

// "auto" stands for these. The last takes every call.
constexpr std::array<std::string_view, 3> kAutomatic{"flash", "tiled", "chunked"};

// Returns null for an unknown name.
const Backend* named(std::string_view name) {
  const auto* const found = std::ranges::find(kBackends, name, &Backend::name);
  return found != kBackends.end() ? found : nullptr;
}

std::string_view trimmed(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  return text;
}

std::vector<const Backend*> look_up(std::string_view names) {
  std::vector<const Backend*> backends;
  for (size_t start = 0; start <= names.size();) {
    const size_t end = std::min(names.find(',', start), names.size());
    const std::string_view name = trimmed(names.substr(start, end - start));
    if (name == "auto") {
      for (const std::string_view automatic : kAutomatic) backends.push_back(named(automatic));
    } else {
      backends.push_back(named(name));
    }
    start = end + 1;
  }
  return backends;
}

// Warns once for each reason. A GPU that the build has no kernels for gets its warning from `flash`.
void warn_of_slow_fallback(std::string_view function, const AttentionCall& call, const Selection& selection) {
  const auto fused = std::ranges::find_if(selection.passed_over, [](const auto& one) { return one.first == "flash"; });
  if (fused == selection.passed_over.end() || selection.backend->name != kAutomatic.back() ||
      call.backend.find("auto") == std::string::npos || !flash::runs_on(call.query.device())) {
    return;
  }
  static std::mutex mutex;
  static std::set<std::string> given;
  if (const std::scoped_lock lock(mutex); !given.insert(fused->second).second) return;
  TORCH_WARN("heddle: ", function, " runs on the backend \"chunked\", which is many times slower, ",
             "since \"flash\" cannot run this call: ", fused->second,
             ". Set backend to \"flash,chunked\" to accept this without a warning.");
}

}  // namespace

Refusal refuse_features(const AttentionCall& call, Features supported) {
  for (const FeatureUse& use : feature_uses(call)) {
    if (use.is_used && !supported.contains(use.feature)) return c10::str("it has no ", use.name);
  }
  return std::nullopt;
}

std::span<const Backend> all_backends() { return kBackends; }

const Backend& backend_named(std::string_view name) {
  const Backend* backend = named(name);
  TORCH_CHECK_VALUE(backend != nullptr, "attention: there is no backend \"", name, "\"");
  return *backend;
}

bool are_known(std::string_view names) { return std::ranges::count(look_up(names), nullptr) == 0; }

std::string known_names() {
  std::string known = "one of auto";
  for (const Backend& backend : kBackends) known.append(", ").append(backend.name);
  return known + ", or a comma-separated list of them";
}

Selection select(std::string_view function, const AttentionCall& call) {
  const std::vector<const Backend*> candidates = look_up(call.backend);
  TORCH_CHECK_VALUE(std::ranges::count(candidates, nullptr) == 0, function, ": backend must be ", known_names(),
                    ", but is \"", call.backend, "\"");
  Selection selection;
  for (const Backend* backend : candidates) {
    Refusal refusal = refuse_features(call, backend->features);
    if (!refusal && backend->limits != nullptr) refusal = backend->limits(call);
    if (!refusal) {
      selection.backend = backend;
      break;
    }
    selection.passed_over.emplace_back(backend->name, std::move(*refusal));
  }
  return selection;
}

const Backend& require(std::string_view function, const AttentionCall& call) {
  const Selection selection = select(function, call);
  if (selection.backend != nullptr) {
    if (call.query.is_cuda()) warn_of_slow_fallback(function, call, selection);
    return *selection.backend;
  }
  std::string reasons;
  for (const auto& [name, reason] : selection.passed_over) {
    reasons.append("\n  ").append(name).append(": ").append(reason);
  }
  C10_THROW_ERROR(ValueError, c10::str(function, ": backend \"", call.backend, "\" cannot run this call", reasons));
}

}  // namespace heddle::backends
