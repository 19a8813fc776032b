// What a diffusion transformer adds to plain attention and to a plain block, by the GPU's time in a CUDA graph.

#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#include <heddle/heddle.h>
#include <torch/torch.h>

#include <chrono>
#include <iomanip>
#include <iostream>

namespace {

using torch::Tensor;
using Tensors = std::vector<Tensor>;

double milliseconds_of(const std::function<void()>& work) {
  constexpr int kReplays = 20;
  work();
  torch::cuda::synchronize();
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  work();
  graph.capture_end();
  graph.replay();
  torch::cuda::synchronize();
  const auto start = std::chrono::steady_clock::now();
  for (int replay = 0; replay < kReplays; ++replay) graph.replay();
  torch::cuda::synchronize();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count() / kReplays;
}

/// Times forward plus backward. The first of the `leaves` has the output's shape.
double milliseconds_of_training(const std::function<Tensor()>& forward, const Tensors& leaves) {
  const Tensor incoming = torch::randn_like(leaves.front());
  return milliseconds_of([&] { torch::autograd::grad({forward()}, leaves, {incoming}); });
}

void print_row(const std::string& name, double time, double plain_time) {
  std::cout << std::fixed << std::setprecision(3) << "| " << name << " | " << time << " | " << plain_time << " | "
            << time / plain_time << " |\n"
            << std::flush;
}

/// 16 heads of 128 over 16,384 tokens, of which each query sees an eighth.
void time_chosen_blocks(int64_t block_size) {
  constexpr int64_t kLength = 16384;
  const int64_t blocks = kLength / block_size;
  const auto leaf = [](at::IntArrayRef sizes) {
    return torch::randn(sizes, torch::dtype(torch::kBFloat16).device(torch::kCUDA)).requires_grad_();
  };
  Tensors x{leaf({1, 16, kLength, 128}), leaf({1, 16, kLength, 128}), leaf({1, 16, kLength, 128})};
  const auto choose = [&] { return heddle::top_k_layout(x[0], x[1], block_size, blocks / 8); };
  const Tensor layout = choose();
  heddle::BlockSparseAttentionFuncOptions options;
  const auto attend = [&] { return heddle::block_sparse_attention(x[0], x[1], x[2], layout, block_size, {}, options); };
  const double plain = milliseconds_of_training(attend, x);
  print_row(c10::str("`top_k_layout` alone, blocks of ", block_size), milliseconds_of(choose), plain);

  x.push_back(leaf({16, blocks, blocks}));
  options.score(c10::str("s + gate[h, i // ", block_size, ", j // ", block_size, "]")).tensor("gate", x.back());
  print_row(c10::str("a learned gate, blocks of ", block_size), milliseconds_of_training(attend, x), plain);
}

/// DiT-XL's block on 64 x 256 tokens, with float32 weights under autocast or with weights in bfloat16.
void time_block(torch::ScalarType type) {
  constexpr int64_t kWidth = 1152;
  const auto options = torch::dtype(type).device(torch::kCUDA);
  const Tensor tokens = torch::randn({64, 256, kWidth}, options).requires_grad_();
  const Tensor chunks = torch::randn({64, 6 * kWidth}, options.dtype(torch::kBFloat16)).requires_grad_();
  const auto time_of = [&](bool is_modulated) {
    heddle::TransformerBlock block(heddle::TransformerBlockOptions(heddle::FusedAttentionOptions(kWidth, 16))
                                       .mlp(heddle::FusedMlpOptions().activation(heddle::Activation::kGeluTanh))
                                       .elementwise_affine(!is_modulated));
    block->to(torch::kCUDA, type);
    Tensors leaves = block->parameters();
    leaves.insert(leaves.begin(), tokens);
    if (is_modulated) leaves.push_back(chunks);
    const auto forward = [&] {
      const heddle::AutocastGuard autocast(torch::kCUDA, torch::kBFloat16);
      return is_modulated ? block->forward_modulated({tokens}, heddle::BlockModulation::of_chunks(chunks)).sum()
                          : block(tokens);
    };
    return milliseconds_of_training(forward, leaves);
  };
  const double plain = time_of(false);
  print_row(type == torch::kFloat ? "DiT-XL's block, autocast" : "DiT-XL's block, bfloat16", time_of(true), plain);
}

}  // namespace

int main() try {
  torch::manual_seed(0);
  const c10::cuda::CUDAStreamGuard side_stream(c10::cuda::getStreamFromPool());
  std::cout << "| Case | ms | The plain call, ms | Ratio |\n|---|--:|--:|--:|\n";
  for (const torch::ScalarType type : {torch::kFloat, torch::kBFloat16}) time_block(type);
  for (const int64_t block_size : {64, 128}) time_chosen_blocks(block_size);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
