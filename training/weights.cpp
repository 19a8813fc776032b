#include <heddle/modules/fused_linear.h>
#include <heddle/training/weights.h>
#include <torch/nn/module.h>

#include <numeric>
#include <optional>

namespace heddle {
namespace {

// The checkpoint's names for one of ours, if the rule covers it.
std::optional<std::vector<std::string>> apply(const WeightRule& rule, const std::string& name) {
  std::vector<std::string> wildcards;
  size_t position = 0;
  for (const char c : rule.ours) {
    if (c == '*') {
      const size_t end = std::min(name.find('.', position), name.size());
      wildcards.push_back(name.substr(position, end - position));
      position = end;
    } else if (position < name.size() && name[position] == c) {
      ++position;
    } else {
      return std::nullopt;
    }
  }
  if (position < name.size() && name[position] != '.') return std::nullopt;

  std::vector<std::string> names = rule.theirs;
  for (std::string& theirs : names) {
    for (const std::string& part : wildcards) {
      if (const size_t star = theirs.find('*'); star != std::string::npos) theirs.replace(star, 1, part);
    }
    theirs += name.substr(position);
  }
  return names;
}

void add_views(const WeightRule& rule, const std::vector<std::string>& names, const at::Tensor& tensor,
               TensorMap& views) {
  const std::vector<int64_t> shares = rule.shares.empty() ? std::vector<int64_t>(names.size(), 1) : rule.shares;
  const int64_t total = std::reduce(shares.begin(), shares.end());
  const int64_t rows = tensor.dim() > 0 ? tensor.size(0) : 1;
  if (shares.size() != names.size() || total <= 0 || rows % total != 0) {
    throw std::runtime_error(c10::str("the rule for '", rule.ours, "' cannot split ", tensor.sizes(), " into ",
                                      names.size(), " parts in the proportions ", at::IntArrayRef(shares)));
  }
  int64_t first = 0;
  for (size_t i = 0; i < names.size(); ++i) {
    const at::Tensor part =
        names.size() == 1 ? tensor : tensor.narrow(0, first * rows / total, shares[i] * rows / total);
    views[names[i]] = rule.orientation == Orientation::kInOut && part.dim() == 2 ? part.t() : part;
    first += shares[i];
  }
}

// A 1 x 1 convolution's weight as the matrix that it is.
at::Tensor without_unit_kernel(const at::Tensor& tensor) {
  return tensor.dim() > 2 && tensor.numel() == tensor.size(0) * tensor.size(1) ? tensor.flatten(1) : tensor;
}

std::string listed(const std::string& title, const std::vector<std::string>& names) {
  constexpr size_t kShown = 8;
  if (names.empty()) return "";
  std::string text = "\n  " + title + ":";
  for (size_t i = 0; i < std::min(names.size(), kShown); ++i) text += (i > 0 ? ", " : " ") + names[i];
  return names.size() > kShown ? text + " and " + std::to_string(names.size() - kShown) + " more" : text;
}

/// A quantized layer's weight as a checkpoint of floats has it, perhaps in several parts.
class QuantizedMatrix {
 public:
  QuantizedMatrix(const std::string& prefix, const FusedLinearImpl& layer, WeightRules rules)
      : name_(prefix + "weight"), layer_(&layer), rules_(std::move(rules)) {}

  /// Returns tensors without data that have the parts' names and shapes.
  [[nodiscard]] TensorMap parts() const { return parts_of(empty(at::kMeta)); }
  [[nodiscard]] TensorMap decoded_parts() const { return parts_of(layer_->float_weight()); }

  /// Quantizes the parts that `checkpoint` has.
  void load(const LazyTensors& checkpoint) const {
    if (count_parts_in(checkpoint) > 0) layer_->set_weight(joined(checkpoint));
  }

  [[nodiscard]] bool is_copy_of(const LazyTensors& checkpoint) const {
    return count_parts_in(checkpoint) == std::ssize(parts()) && layer_->holds(joined(checkpoint));
  }

 private:
  [[nodiscard]] at::Tensor empty(const at::TensorOptions& options) const {
    return at::empty({layer_->weight.size(0), layer_->options.in_features()}, options);
  }

  [[nodiscard]] TensorMap parts_of(const at::Tensor& matrix) const {
    return export_weights(TensorMap{{name_, matrix}}, rules_);
  }

  [[nodiscard]] int64_t count_parts_in(const LazyTensors& checkpoint) const {
    return std::ranges::count_if(parts(), [&](const auto& part) { return checkpoint.contains(part.first); });
  }

  /// Reads the parts into one matrix on the layer's device, in a type that rounds none. The layer fills any gap.
  [[nodiscard]] at::Tensor joined(const LazyTensors& checkpoint) const {
    at::ScalarType type = at::kBool;
    for (const auto& [name, part] : parts()) {
      type = c10::promoteTypes(type, checkpoint.contains(name) ? checkpoint.at(name).like.scalar_type() : at::kFloat);
    }
    const bool is_whole = count_parts_in(checkpoint) == std::ssize(parts());
    at::Tensor matrix = is_whole ? empty(layer_->weight.options().dtype(type)) : layer_->float_weight();
    for (const auto& [name, part] : parts_of(matrix)) {
      if (checkpoint.contains(name)) part.copy_(checkpoint.at(name).read().detach().reshape_as(part));
    }
    return matrix;
  }

  std::string name_;
  const FusedLinearImpl* layer_;
  WeightRules rules_;
};

// Takes out of `tensors` the weights and the scales of the quantized layers, unless `checkpoint` has them quantized.
std::vector<QuantizedMatrix> take_quantized(TensorMap& tensors, const torch::nn::Module& module,
                                            const WeightRules& rules, const LazyTensors& checkpoint = {}) {
  std::vector<QuantizedMatrix> matrices;
  for (const auto& [prefix, layer] : quantized_layers(module)) {
    if (checkpoint.contains(prefix + "scales")) continue;
    for (const char* name : {"weight", "scales"}) tensors.erase(prefix + name);
    matrices.emplace_back(prefix, *layer, rules);
  }
  return matrices;
}

// An original serves only while it still rounds to the weight, since its file or the weight may have been changed.
LazyTensor unrounded(const at::Tensor& weight, const LazyTensor& original) {
  const at::ScalarType type = c10::promoteTypes(weight.scalar_type(), original.like.scalar_type());
  const auto read = [=] {
    at::Tensor own = weight.cpu();
    if (type == own.scalar_type()) return own;
    const at::Tensor exact = original.read().cpu().reshape_as(own);
    return (exact.to(own.scalar_type()).equal(own) ? exact : own).to(type);
  };
  return {weight.sizes(), type, read};
}

void add_unrounded(const QuantizedMatrix& matrix, const std::shared_ptr<const LazyTensors>& originals,
                   LazyTensors& weights) {
  const auto is_copy = std::make_shared<std::optional<bool>>();  // The first part that is read finds out for all.
  for (const auto& [name, part] : matrix.parts()) {
    const at::ScalarType type = originals->contains(name) ? originals->at(name).like.scalar_type() : at::kFloat;
    const auto read = [matrix, originals, is_copy, key = name, type] {
      if (!is_copy->has_value()) *is_copy = matrix.is_copy_of(*originals);
      return (*is_copy == true ? originals->at(key).read() : matrix.decoded_parts().at(key)).cpu().to(type);
    };
    weights[name] = {part.sizes(), type, read};
  }
}

}  // namespace

TensorMap export_weights(const TensorMap& tensors, const WeightRules& rules) {
  TensorMap views;
  for (const auto& [name, tensor] : tensors) {
    const auto rule =
        std::ranges::find_if(rules, [&](const WeightRule& candidate) { return apply(candidate, name).has_value(); });
    if (rule == rules.end()) {
      views[name] = tensor.detach();
    } else if (const auto names = apply(*rule, name)) {
      add_views(*rule, *names, tensor.detach(), views);
    }
  }
  return views;
}

TensorMap export_weights(const torch::nn::Module& module, const WeightRules& rules) {
  TensorMap tensors;
  for (const auto& group : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : group) tensors[item.key()] = item.value();
  }
  TensorMap quantized;
  for (const auto& [prefix, layer] : quantized_layers(module)) {
    for (const char* name : {"weight", "scales"}) quantized.insert(tensors.extract(prefix + name));
  }
  TensorMap views = export_weights(tensors, rules);
  views.merge(quantized);
  return views;
}

LazyTensors unrounded_weights(const torch::nn::Module& module, const WeightRules& rules, const LazyTensors& originals) {
  TensorMap tensors = export_weights(module, rules);
  const auto shared_originals = std::make_shared<const LazyTensors>(originals);
  LazyTensors weights;
  for (const QuantizedMatrix& matrix : take_quantized(tensors, module, rules)) {
    add_unrounded(matrix, shared_originals, weights);
  }
  for (const auto& [name, tensor] : tensors) {
    const bool has_original = tensor.is_floating_point() && originals.contains(name);
    weights[name] = unrounded(tensor, has_original ? originals.at(name) : LazyTensor(tensor));
  }
  return weights;
}

std::string former_name(const torch::nn::Module& model, const std::string& name) {
  const auto* const renamed = dynamic_cast<const RenamedTensors*>(&model);
  if (renamed == nullptr) return name;
  for (const WeightRule& rule : renamed->former_names) {
    if (const auto names = apply(rule, name)) return names->front();
  }
  return name;
}

LoadReport load_weights(torch::nn::Module& module, const TensorMap& checkpoint, const WeightRules& rules,
                        Strictness strictness) {
  return stream_weights(module, {checkpoint.begin(), checkpoint.end()}, rules, strictness);
}

LoadReport stream_weights(torch::nn::Module& module, const LazyTensors& checkpoint, const WeightRules& rules,
                          Strictness strictness) {
  TensorMap targets = export_weights(module, rules);
  const std::vector<QuantizedMatrix> quantized = take_quantized(targets, module, rules, checkpoint);
  TensorMap needed = targets;
  for (const QuantizedMatrix& matrix : quantized) needed.merge(matrix.parts());
  LoadReport report;
  std::vector<std::string> misshapen;
  for (const auto& [name, target] : needed) {
    const auto found = checkpoint.find(name);
    if (found == checkpoint.end()) {
      report.missing.push_back(name);
    } else if (without_unit_kernel(found->second.like).sizes() != without_unit_kernel(target).sizes()) {
      misshapen.push_back(c10::str(name, " is ", found->second.like.sizes(), " for ", target.sizes()));
    }
  }
  for (const auto& [name, tensor] : checkpoint) {
    if (!needed.contains(name)) report.unexpected.push_back(name);
  }
  std::string faults = listed("wrong shape", misshapen);
  if (strictness == Strictness::kStrict) {
    faults += listed("missing", report.missing) + listed("unexpected", report.unexpected);
  }
  if (!faults.empty()) throw std::runtime_error("load_weights: the checkpoint does not fit the module" + faults);

  for (const auto& [name, target] : targets) {
    if (checkpoint.contains(name)) target.copy_(checkpoint.at(name).read().detach().reshape_as(target));
  }
  for (const QuantizedMatrix& matrix : quantized) matrix.load(checkpoint);
  return report;
}

void load_spatial_attention(torch::nn::Module& module, const TensorMap& checkpoint, const std::string& prefix) {
  struct Names {
    std::string norm, query, key, value, out;
  };
  const std::string start = prefix.empty() || prefix.ends_with('.') ? prefix : prefix + ".";
  TensorMap block = checkpoint;
  std::erase_if(block, [&](const auto& entry) { return !entry.first.starts_with(start); });
  for (const Names& names : {Names{"norm", "q", "k", "v", "proj_out"},
                             {"group_norm", "to_q", "to_k", "to_v", "to_out.0"},
                             {"group_norm", "query", "key", "value", "proj_attn"}}) {
    if (!block.contains(start + names.query + ".weight")) continue;
    load_weights(module, block,
                 {{"norm", {start + names.norm}},
                  {"qkv", {start + names.query, start + names.key, start + names.value}},
                  {"q", {start + names.query}},
                  {"kv", {start + names.key, start + names.value}},
                  {"out", {start + names.out}}});
    return;
  }
  throw std::runtime_error(c10::str("load_spatial_attention: the checkpoint has none of ", start, "q.weight, ", start,
                                    "to_q.weight and ", start, "query.weight"));
}

}  // namespace heddle
