// Runs one rank of eight on one GPU. A device copy stands in for each transfer, so this measures a rank's kernels, its
// memory and the bytes that it would send, but no network.

#include <c10/cuda/CUDACachingAllocator.h>
#include <heddle/heddle.h>
#include <torch/torch.h>

#include <iomanip>
#include <iostream>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace {

using torch::Tensor;
using Tensors = std::vector<Tensor>;
using Work = c10::intrusive_ptr<c10d::Work>;

constexpr int kRanks = 8;
constexpr double kOthers = (kRanks - 1.0) / kRanks;
constexpr double kMebibyte = 1 << 20;

/// Rank 0 always answers that it has found no fault.
class AgreeableStore : public c10d::HashStore {
 public:
  std::vector<uint8_t> get(const std::string& /*key*/) override { return {}; }
};

/// Counts what the usual ring algorithm of each collective call sends.
class CopyingBackend : public c10d::Backend {
 public:
  explicit CopyingBackend(int rank) : Backend(rank, kRanks) {}

  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& /*options*/) override {
    return done(tensors, tensors[0], 0);
  }
  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& /*options*/) override {
    return done(tensors, tensors[0], 2 * kOthers);
  }

  Work alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& sizes, std::vector<int64_t>& /*sent_sizes*/,
                     const c10d::AllToAllOptions& /*options*/) override {
    // Where a rank sends more than it receives, or less, the copy has the larger size.
    const int64_t larger = std::max(output.numel(), input.numel());
    const auto sized = [&](const Tensor& one) { return one.numel() == larger ? one : one.new_empty({larger}); };
    sized(output).copy_(sized(input));
    return done({output}, input, sizes.empty() ? kOthers : 1);
  }

  Work allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions& /*options*/) override {
    for (const Tensor& output : outputs[0]) output.copy_(inputs[0]);
    return done(outputs[0], inputs[0], kRanks - 1);
  }

  Work reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                      const c10d::ReduceScatterOptions& /*options*/) override {
    return done({outputs[0].copy_(inputs[0][rank_])}, outputs[0], kRanks - 1);
  }

  double sent_bytes = 0;

 private:
  Work done(const Tensors& results, const Tensor& sent, double times) {
    sent_bytes += times * static_cast<double>(sent.nbytes());
    const auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results);
    return c10d::Work::create_from_future(future);
  }
};

struct Cost {
  double milliseconds;
  double peak_mebibytes;  ///< of all tensors
  double sent_mebibytes;
};

class OneRank {
 public:
  explicit OneRank(int rank) : backend_(c10::make_intrusive<CopyingBackend>(rank)) {
    using Type = c10d::ProcessGroup::BackendType;
    const auto group = c10::make_intrusive<c10d::ProcessGroup>(c10::make_intrusive<AgreeableStore>(), rank, kRanks);
    for (const auto device : {torch::kCPU, torch::kCUDA}) group->setBackend(device, Type::CUSTOM, backend_);
    group->setDefaultBackend(Type::CUSTOM);
    ranks = heddle::Ranks(group, torch::Device(torch::kCUDA, 0));
  }

  /// Returns the means over some steps, after as many that warm the GPU up.
  Cost measure(int steps, const std::function<void()>& step) const {
    namespace allocator = c10::cuda::CUDACachingAllocator;
    const auto run = [&] {
      for (int number = 0; number < steps; ++number) step();
      torch::cuda::synchronize();
      return std::chrono::steady_clock::now();
    };
    const auto start = run();
    allocator::resetPeakStats(0);
    backend_->sent_bytes = 0;
    const std::chrono::duration<double, std::milli> time = run() - start;
    return {time.count() / steps, static_cast<double>(allocator::getDeviceStats(0).requested_bytes[0].peak) / kMebibyte,
            backend_->sent_bytes / steps / kMebibyte};
  }

  heddle::Ranks ranks;

 private:
  c10::intrusive_ptr<CopyingBackend> backend_;
};

void print_attention(int64_t heads, int64_t key_heads) {
  constexpr int64_t kTokens = 131072;
  const auto options = heddle::AttentionOptions().is_causal(true).enable_gqa(true);
  const auto measure = [&](const OneRank& one, int64_t tokens, const std::function<Tensor(const Tensors&)>& attend) {
    const auto draw = [&](int64_t count) {
      return torch::randn({1, tokens, count, 128}, torch::device(torch::kCUDA).dtype(torch::kBFloat16)).transpose(1, 2);
    };
    const Tensors in{draw(heads).requires_grad_(), draw(key_heads).requires_grad_(), draw(key_heads).requires_grad_()};
    const Tensor incoming = draw(heads);
    return one.measure(tokens == kTokens ? 1 : 8, [&] { torch::autograd::grad({attend(in)}, in, {incoming}); });
  };
  const Cost unsplit = measure(OneRank(1), kTokens,
                               [&](const Tensors& in) { return heddle::attention(in[0], in[1], in[2], {}, options); });
  const auto print = [&](const std::string& mode, const Cost& cost, int parts) {
    std::cout << "| " << heads << " heads on " << key_heads << " | " << mode << " | " << std::setprecision(0)
              << cost.milliseconds << " | " << std::setprecision(2) << cost.milliseconds * parts / unsplit.milliseconds
              << " | " << std::setprecision(0) << cost.peak_mebibytes << " | " << cost.sent_mebibytes << " |\n";
  };
  print("unsplit", unsplit, 1);
  for (const int rank : {1, kRanks - 1}) {
    const OneRank one(rank);
    print("ring, rank " + std::to_string(rank),
          measure(one, kTokens / kRanks,
                  [&](const Tensors& in) { return heddle::ring_attention(one.ranks, in[0], in[1], in[2], options); }),
          kRanks);
  }
  const OneRank one(1);
  print("all-to-all",
        measure(one, kTokens / kRanks,
                [&](const Tensors& in) {
                  return heddle::context_parallel_attention(one.ranks, in[0], in[1], in[2], {}, options);
                }),
        kRanks);
}

/// A few tokens leave the memory to the weights and their state.
void print_optimizer(bool is_sharded) {
  const OneRank one(1);
  torch::nn::Sequential model;
  for (int layer = 0; layer < 32; ++layer) {
    model->push_back(heddle::FusedMlp(heddle::FusedMlpOptions(2048).placement(torch::device(one.ranks.device()))));
  }
  double parameters = 0;
  for (const Tensor& parameter : model->parameters()) parameters += static_cast<double>(parameter.numel());
  const auto step = [&](heddle::FusedAdamW& optimizer, auto& averager) {
    optimizer.zero_grad();
    averager.backward([&] {
      const heddle::AutocastGuard autocast(torch::kCUDA, torch::kBFloat16);
      return model->forward(torch::ones({16, 2048}, one.ranks.device())).sum();
    }());
    optimizer.clip_and_step(1);
  };
  Cost cost{};
  if (is_sharded) {
    heddle::ShardedAdamW optimizer(*model, torch::optim::AdamWOptions(), one.ranks, torch::kBFloat16);
    cost = one.measure(2, [&] { step(optimizer, optimizer); });
  } else {
    heddle::DataParallel parallel(*model, one.ranks);
    heddle::FusedAdamW optimizer(model->parameters());
    cost = one.measure(2, [&] { step(optimizer, parallel); });
  }
  std::cout << std::setprecision(2) << "| " << (is_sharded ? "`ShardedAdamW`" : "`DataParallel`") << " | "
            << parameters / 1e9 << "B | " << cost.peak_mebibytes * kMebibyte / parameters << " | "
            << cost.sent_mebibytes * kMebibyte / parameters << " |\n";
}

}  // namespace

int main() try {
  std::cout << std::fixed
            << "| Heads of 128 | Mode | ms | Over its share of the unsplit call | Peak MiB | MiB sent "
               "|\n|---|---|--:|--:|--:|--:|\n";
  print_attention(32, 8);
  print_attention(16, 16);
  std::cout << "\n| Optimizer | Parameters | Peak bytes a parameter | Bytes sent a parameter |\n|---|--:|--:|--:|\n";
  for (const bool is_sharded : {false, true}) print_optimizer(is_sharded);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
