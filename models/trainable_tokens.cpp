#include <heddle/models/trainable_tokens.h>
#include <torch/torch.h>

namespace heddle::models {

TrainableTokens::TrainableTokens(const torch::Tensor& table, Tokens numbers) : tokens(std::move(numbers)) {
  std::ranges::sort(tokens);
  tokens.erase(std::ranges::unique(tokens).begin(), tokens.end());
  for (const int64_t token : tokens) {
    TORCH_CHECK_VALUE(token >= 0 && token < table.size(0), "there is no token ", token, " among ", table.size(0));
    register_parameter(std::to_string(token), table[token].detach().to(torch::kFloat).clone());
  }
}

// Slices need no indices on the device, so a CUDA graph can capture the call.
torch::Tensor TrainableTokens::written_into(const torch::Tensor& table) const {
  if (!is_enabled) return table;
  const std::vector<torch::Tensor> rows = parameters();
  std::vector<torch::Tensor> pieces;
  int64_t next = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    pieces.push_back(table.slice(0, next, tokens[i]));
    pieces.push_back(rows[i].unsqueeze(0).to(table.device(), table.scalar_type()));
    next = tokens[i] + 1;
  }
  pieces.push_back(table.slice(0, next));
  return torch::cat(pieces);
}

Tokens untrained_among(const Tokens& candidates, const torch::Tensor& table) {
  // The rows of SmolLM2's chat tokens have a cosine of 0.9998 with others in the base model, and 0.993 once tuned.
  constexpr double kParallel = 0.999;
  constexpr double kShort = 0.1;  // a part of the mean length
  constexpr int64_t kRowsAtOnce = 4096;
  if (candidates.empty()) return {};
  const torch::NoGradGuard no_grad;
  const auto direction = [](const torch::Tensor& rows) { return rows / rows.norm(2, 1, true).clamp_min(1e-30); };
  const torch::Tensor rows = table.index({torch::tensor(candidates)}).to(torch::kFloat);
  const auto count_parallel = [&](const torch::Tensor& others) {
    return direction(others).mm(direction(rows).t()).gt(kParallel).sum(0);
  };
  torch::Tensor parallel = rows.new_zeros({rows.size(0)});  // Each row also counts itself.
  torch::Tensor sum = rows.new_zeros({1, rows.size(1)});
  double lengths = 0;
  for (const torch::Tensor& part : table.split(kRowsAtOnce)) {
    const torch::Tensor others = part.to(torch::kFloat);
    parallel += count_parallel(others);
    sum += others.sum(0);
    lengths += others.norm(2, 1).sum().item<double>();
  }
  const torch::Tensor is_short = rows.norm(2, 1) < kShort * lengths / static_cast<double>(table.size(0));
  const torch::Tensor is_untrained = is_short.logical_or(parallel + count_parallel(sum) > 1).cpu();
  Tokens untrained;
  for (int64_t i = 0; i < std::ssize(candidates); ++i) {
    if (is_untrained[i].item<bool>()) untrained.push_back(candidates[i]);
  }
  return untrained;
}

}  // namespace heddle::models
