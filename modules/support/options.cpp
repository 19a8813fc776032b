#include <heddle/autograd/attention/options.h>
#include <heddle/autograd/layers/names.h>
#include <heddle/modules/support/options.h>

#include <cmath>
#include <ostream>

namespace heddle::modules {
namespace {

void check_size(yaml::Fields& fields, const std::string& key, int64_t size) {
  constexpr int64_t kMaxSize = 1 << 24;  // keeps the products of sizes from overflowing
  fields.check(size > 0 && size <= kMaxSize, key, "must be in [1, 2^24], but is " + std::to_string(size));
}

}  // namespace

void describe_type(yaml::Fields& fields, const char* type) {
  std::string given = type;
  fields.choice("type", given, {type});
}

void describe_size(yaml::Fields& fields, const std::string& key, int64_t& size) {
  size > 0 ? fields.optional(key, size) : fields.required(key, size);
  check_size(fields, key, size);
}

void describe_size(yaml::Fields& fields, const std::string& key, std::optional<int64_t>& size) {
  fields.optional(key, size);
  check_size(fields, key, size.value_or(1));
}

void describe_heads(yaml::Fields& fields, int64_t& embed_dim, int64_t& num_heads, const std::string& groups_key,
                    std::optional<int64_t>& groups, std::optional<int64_t>& head_dim) {
  const auto divides = [](int64_t part, int64_t whole) { return part > 0 && whole % part == 0; };
  describe_size(fields, "embed_dim", embed_dim);
  describe_size(fields, "num_heads", num_heads);
  fields.optional(groups_key, groups);
  fields.check(divides(groups.value_or(1), num_heads), groups_key,
               "must divide num_heads = " + std::to_string(num_heads));
  describe_size(fields, "head_dim", head_dim);
  fields.check(head_dim || divides(num_heads, embed_dim), "num_heads",
               "must divide embed_dim = " + std::to_string(embed_dim) + ", unless head_dim is set");
}

void describe_dropout(yaml::Fields& fields, double& dropout) {
  fields.optional("dropout", dropout);
  fields.check(dropout >= 0 && dropout <= 1, "dropout", "must be in [0, 1]");
  if (!fields.is_reading()) return;
  double keep_prob = 1 - dropout;
  fields.optional("keep_prob", keep_prob);
  if (!fields.has("keep_prob")) return;
  constexpr double kRounding = 1e-12;
  fields.check(keep_prob > 0 && keep_prob <= 1, "keep_prob", "must be in (0, 1]");
  fields.check(!fields.has("dropout") || std::abs(keep_prob + dropout - 1) < kRounding, "keep_prob",
               "clashes with dropout, of which it is 1 minus; give one of them");
  // So that 0.9 is written back as a dropout of 0.1, not of 0.09999999999999998.
  if (!fields.has("dropout")) dropout = std::round((1 - keep_prob) * 1e15) / 1e15;
}

void describe_norm(yaml::Fields& fields, NormType& type, double& eps) {
  fields.choice("norm_type", type, autograd::kNormNames);
  fields.optional("eps", eps);
  fields.check(eps >= 0, "eps", "must not be negative");
}

void describe_shared(yaml::Fields& fields, SharedOptions& options) {
  fields.optional("causal", options.is_causal);
  describe_dropout(fields, options.dropout_p);
  autograd::describe_scores(fields, options);
}

void validate(const char* type, const yaml::Description& describe) {
  try {
    yaml::read(yaml::write(describe), describe);
  } catch (const yaml::Error& error) {
    C10_THROW_ERROR(ValueError, c10::str(type, ": ", error.what()));
  }
}

void print(std::ostream& stream, const char* type, const yaml::Description& describe) {
  stream << "heddle::" << type << "(";
  const yaml::Node values = yaml::write(describe);
  const char* separator = "";
  for (const yaml::Node& value : values.children()) {
    const yaml::Node* shown = value.kind() == yaml::Node::Kind::kMap ? value.find("type") : &value;
    if (value.key() == "type" || shown == nullptr || shown->kind() != yaml::Node::Kind::kScalar) continue;
    stream << std::exchange(separator, ", ") << value.key() << "=" << shown->as_string();
  }
  stream << ")";
}

}  // namespace heddle::modules
