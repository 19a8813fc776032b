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
  return export_weights(tensors, rules);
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
  const TensorMap targets = export_weights(module, rules);
  LoadReport report;
  std::vector<std::string> misshapen;
  for (const auto& [name, target] : targets) {
    const auto found = checkpoint.find(name);
    if (found == checkpoint.end()) {
      report.missing.push_back(name);
    } else if (without_unit_kernel(found->second.like).sizes() != without_unit_kernel(target).sizes()) {
      misshapen.push_back(c10::str(name, " is ", found->second.like.sizes(), " for ", target.sizes()));
    }
  }
  for (const auto& [name, tensor] : checkpoint) {
    if (!targets.contains(name)) report.unexpected.push_back(name);
  }
  std::string faults = listed("wrong shape", misshapen);
  if (strictness == Strictness::kStrict) {
    faults += listed("missing", report.missing) + listed("unexpected", report.unexpected);
  }
  if (!faults.empty()) throw std::runtime_error("load_weights: the checkpoint does not fit the module" + faults);

  for (const auto& [name, target] : targets) {
    if (checkpoint.contains(name)) target.copy_(checkpoint.at(name).read().detach().reshape_as(target));
  }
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
