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

namespace heddle::backends {
namespace {

template <sdpa::Kernel kKernel>
constexpr Backend sdpa_backend(std::string_view name) {
  return {.name = name,
          .refusal = [](const AttentionCall& call) { return sdpa::refusal(call, kKernel); },
          .compose = [](const AttentionCall& call) { return sdpa::compose(call, kKernel); }};
}

template <flash::Mainloop (*kChoose)(const AttentionCall&)>
constexpr Backend flash_backend(std::string_view name) {
  Backend backend{.name = name,
                  .refusal = [](const AttentionCall& call) { return flash::refusal(kChoose(call), call); },
                  .needs_pre_pass = true};
  if constexpr (kWithCuda) {
    backend.forward = [](const AttentionCall& call, const AttentionResult& result) {
      flash::forward(kChoose(call), call, result);
    };
    backend.backward = [](const AttentionCall& call, const AttentionResult& result,
                          const AttentionGradients& gradients) {
      flash::backward(kChoose(call), call, result, gradients);
    };
  }
  return backend;
}

template <sage::Values kValues>
constexpr Backend sage_backend(std::string_view name) {
  Backend backend{.name = name, .refusal = sage::refusal, .needs_pre_pass = true};
#ifdef HEDDLE_WITH_HOPPER
  backend.forward = [](const AttentionCall& call, const AttentionResult& result) {
    sage::forward(kValues, call, result);
  };
  backend.backward = sage::backward;
#endif
  return backend;
}

flash::Mainloop always_sm80(const AttentionCall& /*call*/) { return flash::Mainloop::kSm80; }

constexpr std::array kBackends{
    flash_backend<flash::best_mainloop>("flash"),
    flash_backend<always_sm80>("flash_sm80"),
    Backend{.name = "tiled", .refusal = tiled::refusal, .forward = tiled::forward, .backward = tiled::backward},
    Backend{.name = "materialized",
            .refusal = refuse_extras,
            .forward = materialized::forward,
            .backward = materialized::backward,
            .saves_probabilities = true},
    Backend{.name = "chunked", .forward = chunked::forward, .backward = chunked::backward},
    sage_backend<sage::Values::kFp8>("sage"),
    sage_backend<sage::Values::kFloat16>("sage_fp16"),
    Backend{.name = "reference", .compose = reference::compose},
    sdpa_backend<sdpa::Kernel::kAny>("sdpa"),
    sdpa_backend<sdpa::Kernel::kCudnn>("sdpa_cudnn"),
    sdpa_backend<sdpa::Kernel::kFlash>("sdpa_flash"),
    sdpa_backend<sdpa::Kernel::kEfficient>("sdpa_efficient"),
};

// What "auto" stands for. The last takes every call.
constexpr std::array<std::string_view, 3> kAutomatic{"flash", "tiled", "chunked"};

// Null for an unknown name.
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

}  // namespace

bool are_known(std::string_view names) { return std::ranges::count(look_up(names), nullptr) == 0; }

std::string known_names() {
  std::string known = "one of auto";
  for (const Backend& backend : kBackends) known.append(", ").append(backend.name);
  return known + ", or a comma-separated list of them";
}

std::vector<const Backend*> candidates(std::string_view function, std::string_view names) {
  TORCH_CHECK_VALUE(are_known(names), function, ": backend must be ", known_names(), ", but is \"", names, "\"");
  return look_up(names);
}

Selection select(std::string_view function, const AttentionCall& call, std::string_view names) {
  Selection selection;
  for (const Backend* backend : candidates(function, names)) {
    Refusal refusal = backend->refusal != nullptr ? backend->refusal(call) : std::nullopt;
    if (!refusal) {
      selection.backend = backend;
      break;
    }
    selection.passed_over.emplace_back(backend->name, std::move(*refusal));
  }
  return selection;
}

const Backend& require(std::string_view function, const AttentionCall& call, std::string_view names) {
  const Selection selection = select(function, call, names);
  if (selection.backend != nullptr) return *selection.backend;
  std::string reasons;
  for (const auto& [name, reason] : selection.passed_over) {
    reasons.append("\n  ").append(name).append(": ").append(reason);
  }
  C10_THROW_ERROR(ValueError, c10::str(function, ": backend \"", names, "\" cannot run this call", reasons));
}

}  // namespace heddle::backends
