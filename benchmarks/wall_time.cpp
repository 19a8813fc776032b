// Forward plus backward as a C++ program sees them: by the wall clock, with the host's work included.

#include <heddle/heddle.h>
#include <torch/torch.h>

#include <chrono>
#include <iomanip>
#include <iostream>

namespace {

using torch::Tensor;
using Tensors = std::vector<Tensor>;

/// A function and the tensors whose gradients it is asked for, the first of which has its output's shape.
struct Contestant {
  std::function<Tensor()> forward;
  Tensors leaves;

  [[nodiscard]] Tensors step(const Tensor& incoming) const {
    const Tensor output = forward();
    Tensors results = torch::autograd::grad({output}, leaves, {incoming});
    results.push_back(output.detach());
    if (output.is_cuda()) torch::cuda::synchronize();
    return results;
  }
};

void require_same(const std::string& name, const Tensors& actual, const Tensors& expected) {
  for (size_t i = 0; i < actual.size(); ++i) {
    const Tensor theirs = expected[i].to(torch::kFloat);
    const auto error = (actual[i].to(torch::kFloat).dist(theirs) / theirs.norm()).item<double>();
    TORCH_CHECK(error < 0.02, name, ": result ", i, " differs by ", error);
  }
}

void print_row(const std::string& name, const std::string& peer_name, const Contestant& ours, const Contestant& peer,
               int repeats, bool has_dropout = false) {
  const Tensor incoming = torch::randn_like(ours.leaves.front());
  if (!has_dropout) require_same(name, ours.step(incoming), peer.step(incoming));
  const Tensor times = torch::empty({2, repeats}, torch::kDouble);
  for (int turn = 0; turn < 2 * repeats; ++turn) {
    const auto start = std::chrono::steady_clock::now();
    std::ignore = (turn % 2 == 0 ? ours : peer).step(incoming);
    const std::chrono::duration<double, std::milli> elapsed = std::chrono::steady_clock::now() - start;
    times.accessor<double, 2>()[turn % 2][turn / 2] = elapsed.count();
  }
  const auto our_time = times[0].median().item<double>();
  const auto peer_time = times[1].median().item<double>();
  std::cout << std::fixed << std::setprecision(3) << "| " << name << " | " << our_time << " | " << peer_time << " (`"
            << peer_name << "`) | " << std::setprecision(2) << peer_time / our_time << " |\n";
}

/// So small that only the host's work counts.
void time_tiny_call(const torch::TensorOptions& options) {
  const auto leaf = [&] { return torch::randn({1, 2, 64, 64}, options).requires_grad_(); };
  const Tensors x{leaf(), leaf(), leaf()};
  print_row("`attention` 1x2x64x64", "scaled_dot_product_attention",
            {[&] { return heddle::attention(x[0], x[1], x[2]); }, x},
            {[&] { return torch::scaled_dot_product_attention(x[0], x[1], x[2]); }, x}, 500);
}

/// Both projections and causal attention, with the same weights.
void time_module(const torch::TensorOptions& options, int64_t batch, int64_t length) {
  constexpr int64_t kWidth = 768;
  constexpr int64_t kHeads = 12;
  heddle::FusedAttention ours(heddle::FusedAttentionOptions(kWidth, kHeads).output_projection(true).causal(true));
  torch::nn::MultiheadAttention peer(kWidth, kHeads);
  ours->to(options.device(), options.dtype().toScalarType());
  const Tensors weights = ours->parameters();
  for (size_t i = 0; i < weights.size(); ++i) peer->parameters()[i].set_data(weights[i].detach());

  const Tensor input = torch::randn({batch, length, kWidth}, options).requires_grad_();
  const Tensor future = torch::full({length, length}, -INFINITY, options).triu(1);
  const auto leaves_of = [&](Tensors parameters) {
    parameters.insert(parameters.begin(), input);
    return parameters;
  };
  const auto sequence_first = [&] {
    const Tensor x = input.transpose(0, 1);
    return std::get<0>(peer(x, x, x, Tensor(), /*need_weights=*/false, future)).transpose(0, 1);
  };
  print_row(c10::str("`FusedAttention`, causal ", batch, "x", kHeads, "x", length, "x", kWidth / kHeads),
            "nn::MultiheadAttention", {[&] { return ours(input); }, leaves_of(weights)},
            {sequence_first, leaves_of(peer->parameters())}, 20);
}

/// Six layers with LibTorch's default options, dropout among them, and float32 weights under autocast.
void time_encoder(const torch::TensorOptions& options, int64_t batch, int64_t length) {
  const torch::nn::TransformerEncoderOptions sizes(torch::nn::TransformerEncoderLayerOptions(512, 8), 6);
  heddle::TransformerEncoder ours(sizes);
  torch::nn::TransformerEncoder peer(sizes);
  const Tensor input = torch::randn({length, batch, 512}, options.device()).requires_grad_();
  const auto contestant = [&](auto& encoder) {
    encoder->to(options.device());
    encoder->eval();
    Tensors leaves = encoder->parameters();
    leaves.insert(leaves.begin(), input);
    return Contestant{[&] {
                        const heddle::AutocastGuard autocast(options.device().type(), options.dtype().toScalarType());
                        return encoder(input);
                      },
                      leaves};
  };
  const std::array both{contestant(ours), contestant(peer)};
  const std::string name = c10::str("`TransformerEncoder`, six layers ", batch, "x8x", length, "x64");
  require_same(name, {both[0].forward().detach()}, {both[1].forward().detach()});
  ours->train();
  peer->train();
  print_row(name, "nn::TransformerEncoder", both[0], both[1], 10, /*has_dropout=*/true);
}

}  // namespace

int main() try {
  torch::manual_seed(0);
  const bool has_gpu = torch::cuda::is_available();
  const auto options = has_gpu ? torch::dtype(torch::kBFloat16).device(torch::kCUDA) : torch::dtype(torch::kFloat);
  std::cout << "| Case | Heddle, ms | LibTorch, ms | Speed-up |\n|---|--:|--:|--:|\n";
  time_tiny_call(options);
  time_module(options, has_gpu ? 32 : 2, has_gpu ? 512 : 128);
  if (has_gpu) time_module(options, 4, 4096);
  time_encoder(options, has_gpu ? 32 : 2, has_gpu ? 512 : 128);
  if (has_gpu) time_encoder(options, 4, 4096);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
