// A parameter is flattened, padded to a multiple of the ranks, and cut into equal parts. Parameters travel in buckets,
// as a matrix with a row for each rank.

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <c10/util/ScopeExit.h>
#include <heddle/training/distributed/replicas.h>
#include <heddle/training/distributed/transfer.h>
#include <heddle/training/sharded_optimizer.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/nn/module.h>

#include <unordered_map>
#include <unordered_set>

namespace heddle {
namespace training {

namespace {

/// Returns [ranks, n].
at::Tensor as_parts(const at::Tensor& whole, int64_t ranks) {
  const int64_t padding = (ranks - (whole.numel() % ranks)) % ranks;
  const at::Tensor flat = whole.detach().flatten();
  return (padding > 0 ? at::constant_pad_nd(flat, {0, padding}) : flat)
      .view({ranks, (whole.numel() + padding) / ranks});
}

at::Tensor from_parts(const at::Tensor& parts, const at::Tensor& like) {
  return parts.flatten().narrow(0, 0, like.numel()).view(like.sizes());
}

}  // namespace

struct Shard {
  at::Tensor parameter;
  at::Tensor master;  ///< this rank's part
  size_t bucket = 0;
  int64_t offset = 0;   ///< its first column in the bucket
  int64_t version = 0;  ///< the master's version counter when the parameter last agreed with it

  [[nodiscard]] at::Tensor in(const at::Tensor& bucket_columns) const {
    return bucket_columns.narrow(-1, offset, master.numel());
  }
};

/// Parameters that travel together. They have one type, and are in the order in which a backward pass usually reaches
/// them.
struct Bucket {
  std::vector<size_t> shards;
  int64_t columns = 0;
  size_t missing = 0;  ///< the gradients that this backward pass has yet to give
};

class GradientHook : public torch::autograd::PostAccumulateGradHook {
 public:
  explicit GradientHook(std::function<void()> action) : action_(std::move(action)) {}
  void operator()(const at::Tensor& /*parameter*/) override { action_(); }

 private:
  std::function<void()> action_;
};

}  // namespace training

class ShardedAdamW::State {
 public:
  using Groups = std::vector<torch::optim::OptimizerParamGroup>;

  State(const torch::nn::Module& model, const Groups& groups, Ranks members, at::ScalarType weight_type,
        int64_t bucket_bytes)
      : ranks(std::move(members)) {
    TORCH_CHECK_VALUE(bucket_bytes > 0, "ShardedAdamW: bucket_bytes must be positive, but is ", bucket_bytes);
    TORCH_CHECK_VALUE(weight_type == at::kBFloat16 || weight_type == at::kHalf || weight_type == at::kFloat,
                      "ShardedAdamW: weight_type must be bfloat16, float16 or float32, but is ", weight_type);
    std::unordered_set<const void*> listed;
    for (const auto& group : groups) {
      for (const at::Tensor& parameter : group.params()) listed.insert(parameter.unsafeGetTensorImpl());
    }
    auto parameters = model.named_parameters().pairs();
    std::erase_if(parameters, [&](const auto& named) {
      return listed.erase(named.second.unsafeGetTensorImpl()) == 0 || !named.second.requires_grad();
    });
    TORCH_CHECK_VALUE(listed.empty(), "ShardedAdamW: its groups have a parameter that is not the model's");
    TORCH_CHECK_VALUE(!parameters.empty(), "ShardedAdamW: no parameter requires a gradient");
    for (const auto& [name, parameter] : parameters) {
      TORCH_CHECK_VALUE(!ranks.group() || parameter.device() == ranks.device(), "ShardedAdamW: ", name, " is on ",
                        parameter.device(), ", but this rank's device is ", ranks.device());
    }
    training::copy_from_rank_0("ShardedAdamW", model, ranks);

    std::map<at::ScalarType, size_t> open;
    std::ranges::reverse(parameters);
    for (const auto& [name, parameter] : parameters) add(parameter, weight_type, bucket_bytes, open);
    // A bucket is sent after all those before it, so they go by the last parameter that each waits for.
    std::ranges::sort(buckets_, {}, [](const training::Bucket& bucket) { return bucket.shards.back(); });
    for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
      for (const size_t number : buckets_[bucket].shards) shards_[number].bucket = bucket;
    }
  }

  [[nodiscard]] Groups parts_of(const Groups& groups) {
    Groups own = groups;
    std::unordered_set<const void*> seen;  // a tied parameter is listed twice
    for (auto& group : own) {
      for (at::Tensor& parameter : group.params()) {
        parameter = seen.insert(parameter.unsafeGetTensorImpl()).second ? part_of(parameter) : at::Tensor();
      }
      std::erase_if(group.params(), [](const at::Tensor& part) { return !part.defined(); });
    }
    return own;
  }

  [[nodiscard]] training::Shard* shard_of(const at::Tensor& parameter) {
    const auto found = numbers_.find(parameter.unsafeGetTensorImpl());
    return found != numbers_.end() ? &shards_[found->second] : nullptr;
  }

  [[nodiscard]] at::Tensor part_of(const at::Tensor& parameter) {
    training::Shard* const shard = shard_of(parameter);
    if (shard == nullptr) return {};
    adopt_changes(*shard);
    return shard->master;
  }

  void adopt_changes() {
    for (training::Shard& shard : shards_) adopt_changes(shard);
  }

  void backward(const at::Tensor& loss) {
    namespace variables = torch::autograd::impl;
    sent_buckets_ = 0;
    is_used_.assign(shards_.size(), 0);
    std::vector<bool> had_gradient;
    for (training::Bucket& bucket : buckets_) bucket.missing = bucket.shards.size();
    for (const training::Shard& shard : shards_) {
      had_gradient.push_back(shard.master.grad().defined());
      variables::set_post_acc_grad_hooks(
          shard.parameter, std::make_unique<training::GradientHook>([this, bucket = shard.bucket] {
            --buckets_[bucket].missing;
            while (sent_buckets_ < buckets_.size() && buckets_[sent_buckets_].missing == 0) send_next_bucket();
          }));
    }
    {
      const auto unhook = c10::make_scope_exit([&] {
        for (const training::Shard& shard : shards_) variables::set_post_acc_grad_hooks(shard.parameter, nullptr);
      });
      loss.backward();
    }
    while (sent_buckets_ < buckets_.size()) send_next_bucket();
    receive_last_bucket();

    // Only a rank that has not used some parameter has to wait for the answer.
    const at::Tensor users = ranks.sum(at::tensor(is_used_).to(shards_[0].master.device(), /*non_blocking=*/true));
    if (std::ranges::count(is_used_, 0) == 0) return;
    const at::Tensor counts = users.cpu();
    for (size_t i = 0; i < shards_.size(); ++i) {
      if (counts.const_data_ptr<int32_t>()[i] == 0 && !had_gradient[i]) shards_[i].master.mutable_grad().reset();
    }
  }

  [[nodiscard]] bool has_unsent_gradients() const {
    return std::ranges::any_of(shards_, [](const training::Shard& shard) { return shard.parameter.grad().defined(); });
  }

  void gather_weights() {
    const at::NoGradGuard no_grad;
    training::Transfer earlier;
    for (size_t bucket = 0; bucket <= buckets_.size(); ++bucket) {
      training::Transfer next = bucket < buckets_.size()
                                    ? training::Transfer::all_gather(ranks, own_weights(buckets_[bucket]))
                                    : training::Transfer();
      const at::Tensor parts = std::exchange(earlier, std::move(next)).finish();
      if (bucket == 0) continue;
      for (const size_t number : buckets_[bucket - 1].shards) {
        training::Shard& shard = shards_[number];
        shard.parameter.copy_(training::from_parts(shard.in(parts), shard.parameter));
        shard.version = shard.master._version();
      }
    }
  }

  Ranks ranks;

 private:
  /// A weight that is not its master weight, rounded, has been changed from outside, and replaces that. Values are
  /// compared, since a write through `.data()` leaves no other trace. A master that was itself changed has the say.
  void adopt_changes(training::Shard& shard) const {
    if (shard.master._version() != shard.version) return;
    const at::Tensor master = shard.master.detach();
    const at::Tensor own = training::as_parts(shard.parameter, ranks.size())[ranks.rank()].to(master.device());
    master.copy_(at::where(master.to(own.scalar_type()) == own, master, own));
    shard.version = master._version();
  }

  /// `open` has each type's last bucket.
  void add(const at::Tensor& parameter, at::ScalarType weight_type, int64_t bucket_bytes,
           std::map<at::ScalarType, size_t>& open) {
    const at::Tensor master = training::as_parts(parameter, ranks.size())[ranks.rank()].to(
        at::promote_types(parameter.scalar_type(), at::kFloat), false, /*copy=*/true);
    parameter.mutable_grad().reset();
    if (parameter.dim() >= 2 && parameter.scalar_type() == at::kFloat)
      parameter.set_data(parameter.detach().to(weight_type));
    const auto [entry, is_new] = open.try_emplace(parameter.scalar_type(), buckets_.size());
    if (is_new || buckets_[entry->second].columns * ranks.size() * master.element_size() >= bucket_bytes) {
      entry->second = buckets_.size();
      buckets_.emplace_back();
    }
    training::Bucket& bucket = buckets_[entry->second];
    bucket.shards.push_back(shards_.size());
    numbers_[parameter.unsafeGetTensorImpl()] = shards_.size();
    shards_.push_back({parameter, master.requires_grad_(), 0, bucket.columns, master._version()});
    constexpr int64_t kAlignment = 8;  // The optimizer's kernel reads vectors.
    bucket.columns += (master.numel() + kAlignment) / kAlignment * kAlignment;
  }

  [[nodiscard]] at::Tensor own_weights(const training::Bucket& bucket) const {
    at::Tensor row = shards_[bucket.shards[0]].parameter.new_zeros({bucket.columns});
    for (const size_t number : bucket.shards) shards_[number].in(row).copy_(shards_[number].master);
    return row;
  }

  /// One bucket at a time is on its way, which bounds the memory.
  void send_next_bucket() {
    const at::NoGradGuard no_grad;
    const training::Bucket& bucket = buckets_[sent_buckets_];
    const at::Tensor parts = shards_[bucket.shards[0]].master.new_zeros({ranks.size(), bucket.columns});
    for (const size_t number : bucket.shards) {
      const at::Tensor gradient = std::exchange(shards_[number].parameter.mutable_grad(), {});
      is_used_[number] = gradient.defined() ? 1 : 0;
      if (gradient.defined()) shards_[number].in(parts).copy_(training::as_parts(gradient, ranks.size()));
    }
    receive_last_bucket();
    on_its_way_ = training::Transfer::reduce_scatter(ranks, parts);
    ++sent_buckets_;
  }

  void receive_last_bucket() {
    const at::NoGradGuard no_grad;
    const at::Tensor sums = on_its_way_.finish();
    if (!sums.defined() || sent_buckets_ == 0) return;
    sums.div_(ranks.size());
    for (const size_t number : buckets_[sent_buckets_ - 1].shards) {
      at::Tensor& gradient = shards_[number].master.mutable_grad();
      gradient = gradient.defined() ? gradient.add_(shards_[number].in(sums)) : shards_[number].in(sums).detach();
    }
  }

  std::vector<training::Shard> shards_;
  std::unordered_map<const void*, size_t> numbers_;
  std::vector<training::Bucket> buckets_;

  size_t sent_buckets_ = 0;
  std::vector<int32_t> is_used_;
  training::Transfer on_its_way_;
};

ShardedAdamW::ShardedAdamW(const torch::nn::Module& model, const std::vector<torch::optim::OptimizerParamGroup>& groups,
                           Ranks ranks, at::ScalarType weight_type, int64_t bucket_bytes)
    : ShardedAdamW(std::make_unique<State>(model, groups, std::move(ranks), weight_type, bucket_bytes), groups) {}

ShardedAdamW::ShardedAdamW(const torch::nn::Module& model, const torch::optim::AdamWOptions& options, Ranks ranks,
                           at::ScalarType weight_type, int64_t bucket_bytes)
    : ShardedAdamW(model,
                   {torch::optim::OptimizerParamGroup(model.parameters(),
                                                      std::make_unique<torch::optim::AdamWOptions>(options))},
                   std::move(ranks), weight_type, bucket_bytes) {}

ShardedAdamW::ShardedAdamW(std::unique_ptr<State> state, const std::vector<torch::optim::OptimizerParamGroup>& groups)
    : FusedAdamW(state->parts_of(groups)), shards_(std::move(state)) {}

ShardedAdamW::~ShardedAdamW() = default;

void ShardedAdamW::backward(const at::Tensor& loss) { shards_->backward(loss); }

at::Tensor ShardedAdamW::part_of(const at::Tensor& parameter) const { return shards_->part_of(parameter); }

at::Tensor ShardedAdamW::gather(const at::Tensor& parameter, const at::Tensor& part) const {
  const training::Shard* const shard = shards_->shard_of(parameter);
  TORCH_CHECK_VALUE(shard != nullptr && part.defined() && part.sizes() == shard->master.sizes(),
                    "ShardedAdamW: gather takes a parameter that trains, and a tensor of the shape of its part");
  if (parameter.numel() == 0) return part.new_empty(parameter.sizes());
  return training::from_parts(training::Transfer::all_gather(shards_->ranks, part.detach().contiguous()).finish(),
                              parameter);
}

at::Tensor ShardedAdamW::cut(const at::Tensor& whole) const {
  return training::as_parts(whole, shards_->ranks.size())[shards_->ranks.rank()];
}

void ShardedAdamW::set_master(const at::Tensor& parameter, const at::Tensor& whole) const {
  training::Shard* const shard = shards_->shard_of(parameter);
  TORCH_CHECK_VALUE(shard != nullptr && whole.sizes() == parameter.sizes(),
                    "ShardedAdamW: set_master takes a parameter that trains, and a tensor of its shape");
  shard->master.detach().copy_(cut(whole));
  parameter.detach().copy_(whole.detach());
  shard->version = shard->master._version();
}

void ShardedAdamW::before_step() {
  TORCH_CHECK(!shards_->has_unsent_gradients(),
              "ShardedAdamW: the model holds gradients that it has not seen; call its backward(loss), in place of "
              "loss.backward() or CapturedStep");
  shards_->adopt_changes();
}

at::Tensor ShardedAdamW::whole_norm(const at::Tensor& own) const { return shards_->ranks.sum(own.square()).sqrt(); }

void ShardedAdamW::after_step() { shards_->gather_weights(); }

}  // namespace heddle
