#include <heddle/autograd/support/function.h>
#include <heddle/training/data_parallel.h>
#include <heddle/training/distributed/replicas.h>
#include <torch/nn/module.h>

#include <torch/csrc/distributed/c10d/logger.hpp>
#include <torch/csrc/distributed/c10d/reducer.hpp>

namespace heddle {
namespace {

// The reducer warns when it has searched for unused parameters and found none, which is the usual case here.
class IgnoreWarnings : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

// The reducer takes a gradient when a backward pass reaches its parameter. This loss reaches them all, and adds
// nothing.
struct EmptyLoss {
  static autograd::Tensors forward(autograd::Context& /*context*/, const at::Tensor& like) {
    return {like.new_zeros({})};
  }
  static autograd::Tensors backward(const autograd::Backward& state) { return autograd::Tensors(state.needed.size()); }
};

}  // namespace

DataParallel::DataParallel(const torch::nn::Module& model, Ranks ranks, int64_t bucket_bytes)
    : ranks_(std::move(ranks)) {
  TORCH_CHECK_VALUE(bucket_bytes > 0, "DataParallel: bucket_bytes must be positive, but is ", bucket_bytes);
  if (ranks_.size() == 1) return;
  training::copy_from_rank_0("DataParallel", model, ranks_);

  std::unordered_map<size_t, std::string> names;
  std::unordered_set<const void*> seen;  // a tied parameter has several names
  for (const auto& parameter : model.named_parameters()) {
    if (!parameter->requires_grad() || !seen.insert(parameter->unsafeGetTensorImpl()).second) continue;
    TORCH_CHECK_VALUE(parameter->device() == ranks_.device(), "DataParallel: ", parameter.key(), " is on ",
                      parameter->device(), ", but this rank's device is ", ranks_.device());
    names[parameters_.size()] = parameter.key();
    parameters_.push_back(*parameter);
  }
  TORCH_CHECK_VALUE(!parameters_.empty(), "DataParallel: no parameter requires a gradient");

  // Gradients come in reverse order. The first layers' bucket is small, since nothing is left to hide it behind.
  const int64_t first_bytes = std::min<int64_t>(bucket_bytes, c10d::kDefaultFirstBucketBytes);
  auto buckets = std::get<0>(c10d::compute_bucket_assignment_by_size(
      parameters_, {static_cast<size_t>(first_bytes), static_cast<size_t>(bucket_bytes)}));
  std::ranges::reverse(buckets);
  // The search for unused parameters also keeps the buckets as they are, so a resumed run sums in the same order.
  reducer_ = std::make_shared<c10d::Reducer>(
      parameters_, buckets, ranks_.group(), std::vector<bool>(), bucket_bytes,
      /*find_unused_parameters=*/true, /*gradient_as_bucket_view=*/false, names, first_bytes,
      /*skip_all_reduce_unused_params=*/false, /*use_python_reducer=*/false, std::vector<int64_t>());
  // When the unused parameters change between steps, the reducer tells its logger without checking that it has one.
  logger_ = std::make_shared<c10d::Logger>(reducer_);
  reducer_->set_logger(logger_);
}

void DataParallel::backward(const at::Tensor& loss) {
  if (!reducer_) return loss.backward();
  {
    IgnoreWarnings ignore;
    const c10::WarningUtils::WarningHandlerGuard guard(&ignore);
    reducer_->prepare_for_forward();
    reducer_->prepare_for_backward({loss});
  }
  loss.backward();
  reducer_->check_finalized();
}

void DataParallel::average() {
  if (!reducer_) return;
  const at::AutoGradMode with_graph(true);
  backward(autograd::Function<EmptyLoss>::run(parameters_, parameters_.front())[0]);
}

}  // namespace heddle
