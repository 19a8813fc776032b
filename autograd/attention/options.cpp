#include <c10/core/GradMode.h>
#include <heddle/autograd/attention/expressions.h>
#include <heddle/autograd/attention/options.h>
#include <heddle/backends/attention/backend.h>

#include <cmath>
#include <limits>

namespace heddle::autograd {
namespace {

at::Tensor per_head(const Checks& check, std::string_view name, const at::Tensor& values, const at::Tensor& query) {
  if (!values.defined()) return {};
  check.float_vector(name, values, query.sym_size(1), "query", query);
  return values.to(accumulation_type(query)).contiguous();
}

int64_t window_side(const Checks& check, std::string_view name, int64_t size) {
  check(size >= Band::kUnbounded, name, " must be -1 (unbounded) or more, but is ", size);
  constexpr int64_t kBeyondAnyLength = 1LL << 48;  // and safe to add to one
  return size < kBeyondAnyLength ? size : Band::kUnbounded;
}

}  // namespace

void add_options(const Checks& check, const SharedOptions& options, AttentionCall& call) {
  // The binding below stops compiling when an option is added, so none can be forgotten.
  const auto& [dropout_p, is_causal, scale, backend, bottom_right, window_left, window_right, softcap, key_lengths,
               alibi_slopes, sinks, score, keep, names, tensors, keep_cache] = options;
  const at::Tensor& query = call.query;
  call.backend = backend;

  check.probability("dropout_p", dropout_p);
  call.dropout_p = dropout_p;

  check.finite("scale", scale.value_or(1));
  call.given_scale = scale;

  check(softcap >= 0 && std::isfinite(softcap), "softcap must be 0 (off) or positive, but is ", softcap);
  call.softcap = softcap;

  call.band = {.left = window_side(check, "window_left", window_left),
               .right = window_side(check, "window_right", window_right),
               .bottom_right = bottom_right};
  if (is_causal) call.band.right = 0;

  call.sinks = per_head(check, "sinks", sinks, query);
  call.alibi_slopes = per_head(check, "alibi_slopes", alibi_slopes, query);
  check(!alibi_slopes.defined() || !alibi_slopes.requires_grad() || !c10::GradMode::is_enabled(),
        "alibi_slopes has no gradient, but requires one; detach it, or pass learned slopes as a float mask");

  add_expressions(check, options, call);

  if (key_lengths.defined()) {
    call.key_lengths = checked_lengths(check, "key_lengths", key_lengths, query);
    check(key_lengths.sym_size(0) == query.sym_size(0), "key_lengths must be [B] = [", query.sym_size(0), "], but is ",
          key_lengths.sym_sizes());
  }
}

void describe_scores(yaml::Fields& fields, SharedOptions& options) {
  // A module has keys of its own for the first two, and makes the tensors itself or takes them in `forward`.
  auto& [dropout_p, is_causal, scale, backend, bottom_right, window_left, window_right, softcap, key_lengths,
         alibi_slopes, sinks, score, keep, names, tensors, keep_cache] = options;
  fields.optional("scale", scale);
  fields.optional("bottom_right", bottom_right);
  for (const auto& [key, window] : {std::pair{"window_left", &window_left}, {"window_right", &window_right}}) {
    fields.optional(key, *window);
    fields.check(*window >= Band::kUnbounded, key, "must be -1 (unbounded) or more");
  }
  fields.optional("softcap", softcap);
  fields.check(softcap >= 0, "softcap", "must be 0 (off) or positive");
  describe_expressions(fields, options);
  fields.optional("backend", backend);
  fields.check(backends::are_known(backend), "backend",
               "must be " + backends::known_names() + ", but is \"" + backend + "\"");
}

at::Tensor checked_lengths(const Checks& check, std::string_view name, const at::Tensor& lengths,
                           const at::Tensor& query) {
  check.defined(name, lengths);
  check.same_device(name, lengths, "query", query);
  check(lengths.scalar_type() == at::kInt || lengths.scalar_type() == at::kLong, name,
        " must be int32 or int64, but is ", lengths.scalar_type());
  check(lengths.dim() == 1, name, " must have one axis, but is ", lengths.sym_sizes());
  if (lengths.scalar_type() == at::kInt) return lengths.contiguous();
  using Limits = std::numeric_limits<int32_t>;
  return lengths.clamp(Limits::min(), Limits::max()).to(at::kInt).contiguous();
}

}  // namespace heddle::autograd
