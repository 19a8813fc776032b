// A whole training loop: one attention layer, configured in YAML, learns to repeat the previous token.

#include <heddle/heddle.h>
#include <torch/torch.h>

#include <iostream>

int main() try {
  torch::manual_seed(0);
  const bool has_gpu = torch::cuda::is_available();
  const torch::Device device(has_gpu ? torch::kCUDA : torch::kCPU);
  constexpr int64_t kVocabulary = 16;
  constexpr int64_t kLength = 12;
  constexpr int64_t kWidth = 64;

  const auto options = heddle::options_from_yaml<heddle::FusedAttentionOptions>(
      heddle::yaml::parse("{embed_dim: 64, num_heads: 2, causal: true, dropout: 0.05}"));
  torch::nn::Embedding tokens(kVocabulary, kWidth);
  torch::nn::Embedding positions(kLength, kWidth);
  torch::nn::Sequential body(heddle::FusedAttention(options), torch::nn::Linear(kWidth, kVocabulary));
  torch::nn::ModuleList model(tokens, positions, body);
  model->to(device);
  heddle::FusedAdamW optimizer(model->parameters(), torch::optim::AdamWOptions(1e-2));

  double last_loss = 0;
  for (int step = 1; step <= 200; ++step) {
    const torch::Tensor text = torch::randint(kVocabulary, {32, kLength}, torch::dtype(torch::kLong).device(device));
    torch::Tensor loss;
    {
      const heddle::AutocastGuard autocast(device.type(), has_gpu ? torch::kBFloat16 : torch::kFloat);
      const torch::Tensor logits = body->forward(tokens(text) + positions->weight);
      loss = torch::cross_entropy_loss(logits.slice(1, 1).flatten(0, 1), text.slice(1, 0, -1).flatten());
    }
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    if (step % 50 == 0) std::cout << "step " << step << ": loss " << (last_loss = loss.item<double>()) << '\n';
  }
  return last_loss < 1 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
