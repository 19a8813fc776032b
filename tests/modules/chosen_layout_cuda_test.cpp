#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#include <heddle/tests/support/targets.h>

namespace heddle::testing {
namespace {

class ChosenLayoutCuda : public OnFlash {};

// A capture fails if the host waits for the GPU.
TEST_F(ChosenLayoutCuda, IsChosenAnewAtEachReplayOfAGraph) {
  const Deterministic deterministic;
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  for (const std::string causal : {"false", "true"}) {
    FusedAttention module(options_from_yaml<FusedAttentionOptions>(yaml::parse(
        "{embed_dim: 128, num_heads: 2, qk_norm: rms, causal: " + causal +
        ", sparse: {block_size: 64, pattern: {type: union, patterns: [{type: top_k, k: 2}, {type: fixed}]}}}")));
    module->to(target_.device, target_.type);
    const Tensor x = target_.randn({2, 1000, 128}).requires_grad_();
    const BatchLayout batch{.key_lengths = torch::tensor({700, 1000}).to(x.device())};
    const auto run = [&] {
      const Tensor output = module->forward(x, {}, {}, batch);
      return Evaluation{{output.detach()}, torch::autograd::grad({output}, {x}, {output.detach()})};
    };
    run();
    torch::cuda::synchronize();

    at::cuda::CUDAGraph graph;
    graph.capture_begin();
    const Evaluation captured = run();
    graph.capture_end();
    for (int replay = 0; replay < 2; ++replay) {
      x.detach().normal_();
      graph.replay();
      expect_identical(captured, run());
    }
  }
}

}  // namespace
}  // namespace heddle::testing
