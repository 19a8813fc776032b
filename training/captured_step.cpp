// A graph records what an eager `backward()` would do from the same state, so it gives the same bits. That depends on
// whether the parameters have gradients yet:
//
// - A step's first micro-batch finds none. Its graph writes them into the graphs' memory pool, where they take the
//   place of activations, and the parameters borrow them from there.
// - A later micro-batch finds some. They move to buffers outside the pool, at fixed addresses, and its graph adds to
//   those in place. Heddle's layers do that inside their GEMMs.

#include <ATen/TensorOperators.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <heddle/backends/runtime/graph.h>
#include <heddle/backends/runtime/kernels.h>
#include <heddle/training/captured_step.h>
#include <heddle/training/support/model_snapshot.h>
#include <heddle/training/support/side_stream.h>
#include <torch/csrc/autograd/autograd.h>

#include <map>

namespace heddle {
namespace training {

using TensorVector = std::vector<at::Tensor>;

/// A batch's names, its members' types and shapes, and which parameters have a gradient.
using GraphKey = std::pair<std::vector<std::string>, std::vector<int64_t>>;

/// A graph, with the tensors that it reads and writes.
struct Recording {
  Batch batch;
  std::shared_ptr<backends::Graph> graph;
  StepResult result;
  TensorVector gradients;  ///< the parameters' gradients after a replay
};

}  // namespace training

namespace {

using training::GraphKey;
using training::ModelSnapshot;
using training::Recording;
using training::TensorVector;

GraphKey graph_key(const Batch& batch, const TensorVector& gradients) {
  std::vector<int64_t> numbers;
  for (size_t i = 0; i < batch.size(); ++i) {
    numbers.push_back(batch[i].defined() ? batch[i].dim() : -1);
    if (!batch[i].defined()) continue;
    numbers.push_back(static_cast<int64_t>(batch[i].scalar_type()));
    numbers.insert(numbers.end(), batch[i].sizes().begin(), batch[i].sizes().end());
  }
  for (const at::Tensor& gradient : gradients) numbers.push_back(gradient.defined() ? 1 : 0);
  return {batch.names(), std::move(numbers)};
}

// A copy from pageable memory would make the host wait for the GPU.
void copy_input(const at::Tensor& target, const at::Tensor& source) {
  if (source.defined())
    target.copy_(source.is_cpu() ? source.contiguous().pin_memory() : source, /*non_blocking=*/true);
}

// The gradient's memory goes back to the graphs' pool, where the next capture may use it. So it is valid only until
// any of the graphs is replayed, and many shapes need no more memory than one.
at::Tensor lent_by(const std::shared_ptr<backends::Graph>& graph, const at::Tensor& gradient) {
  if (!gradient.defined() || gradient.numel() == 0) return gradient;
  return at::from_blob(
      gradient.data_ptr(), gradient.sizes(), gradient.strides(), [graph](void* /*data*/) {}, gradient.options());
}

StepResult with_each_tensor(StepResult result, const std::function<at::Tensor(const at::Tensor&)>& function) {
  result.loss = function(result.loss);
  for (auto& [name, metric] : result.metrics) metric = function(metric);
  return result;
}

StepResult detached(const StepResult& result) { return with_each_tensor(result, &at::Tensor::detach); }

StepResult cloned(const StepResult& result) {
  return with_each_tensor(result, [](const at::Tensor& tensor) { return tensor.clone(); });
}

}  // namespace

class CapturedStep::State {
 public:
  State(std::function<ModelSnapshot()> take_snapshot, Loss loss)
      : take_snapshot_(std::move(take_snapshot)), loss_(std::move(loss)) {
    start_over(take_snapshot_());
  }

  StepResult backward(const Batch& batch, double factor) {
    if (ModelSnapshot now = take_snapshot_(); now != snapshot_) start_over(std::move(now));
    if (!captures_) return run_eagerly(batch, factor);
    const c10::DeviceGuard on_device(device());
    move_gradients_to_buffers();
    factor_.fill_(factor);
    if (!is_warm_) return warm_up(batch);
    const Recording* recording = nullptr;
    try {
      recording = &recording_for(batch);
    } catch (const c10::Error& error) {
      release();
      StepResult result = run_eagerly(batch, factor);  // A fault of the function's own throws again here.
      captures_ = false;
      TORCH_WARN("heddle: the step runs without a CUDA graph, since its capture failed: ",
                 error.what_without_backtrace());
      return result;
    }
    for (size_t i = 0; i < batch.size(); ++i) copy_input(recording->batch[i], batch[i]);
    recording->graph->replay();
    set_gradients(recording->gradients);
    return cloned(recording->result);
  }

  void release() {
    // A borrowed gradient would hold on to the whole pool.
    for (const auto& [key, recording] : recordings_) {
      for (size_t i = 0; i < parameters_.size(); ++i) {
        at::Tensor& own = parameters_[i].mutable_grad();
        if (own.defined() && own.is_same(recording.gradients[i]) && !own.is_same(buffers_[i])) own = own.clone();
      }
    }
    recordings_.clear();
    buffers_.assign(parameters_.size(), {});
    if (std::exchange(side_stream_, std::nullopt)) empty_cache();
  }

  [[nodiscard]] size_t graphs() const { return recordings_.size(); }

 private:
  [[nodiscard]] at::Device device() const { return parameters_.front().device(); }

  static void empty_cache() {
    if constexpr (backends::kWithCuda) backends::empty_cache_cuda();
  }

  /// Forgets all that was made for the model as it was.
  void start_over(ModelSnapshot snapshot) {
    TensorVector trained = snapshot.trained();
    TORCH_CHECK_VALUE(!trained.empty(), "CapturedStep: no parameter requires a gradient");
    for (const at::Tensor& parameter : trained) {
      TORCH_CHECK_VALUE(parameter.is_leaf() && parameter.device() == trained.front().device(),
                        "CapturedStep: the parameters must be leaves on one device, but one of shape ",
                        parameter.sizes(), " is not");
    }
    release();
    snapshot_ = std::move(snapshot);
    parameters_ = std::move(trained);
    buffers_.assign(parameters_.size(), {});
    is_warm_ = false;
    captures_ = backends::kWithCuda && device().is_cuda();
    if (captures_) factor_ = at::empty({}, at::dtype(at::kFloat).device(device()));
  }

  [[nodiscard]] TensorVector gradients() const {
    TensorVector all;
    all.reserve(parameters_.size());
    for (const at::Tensor& parameter : parameters_) all.push_back(parameter.grad());
    return all;
  }

  void set_gradients(const TensorVector& all) const {
    for (size_t i = 0; i < parameters_.size(); ++i) parameters_[i].mutable_grad() = all[i];
  }

  void move_gradients_to_buffers() {
    TensorVector sources;
    TensorVector targets;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      at::Tensor& own = parameters_[i].mutable_grad();
      if (!own.defined() || own.is_same(buffers_[i])) continue;
      if (!buffers_[i].defined()) buffers_[i] = at::empty_like(parameters_[i].detach());
      sources.push_back(std::exchange(own, buffers_[i]).detach());
      targets.push_back(own);
    }
    if (!sources.empty()) at::_foreach_copy_(targets, sources);
  }

  [[nodiscard]] StepResult forward(const Batch& batch) const {
    StepResult result = loss_(batch);
    TORCH_CHECK_VALUE(result.loss.defined() && result.loss.numel() == 1 && result.loss.requires_grad(),
                      "CapturedStep: the function must return one number that depends on the parameters");
    for (const auto& [name, metric] : result.metrics) {
      TORCH_CHECK_VALUE(metric.defined(), "CapturedStep: the metric '", name, "' is undefined");
    }
    return result;
  }

  [[nodiscard]] StepResult run_eagerly(const Batch& batch, double factor) const {
    const StepResult result = forward(batch.to(device()));
    (result.loss * factor).backward();
    return detached(result);
  }

  /// Runs the forward and backward passes wholly on the current stream, as a capture needs.
  [[nodiscard]] StepResult run_on_one_stream(const Batch& batch) const {
    // An AccumulateGrad node that is still alive, as DataParallel's are, belongs to another stream. So the parameters
    // get new ones for this call.
    namespace variables = torch::autograd::impl;
    // LibTorch's types of pointer changed after 2.11.
    using Strong = decltype(variables::try_get_grad_accumulator(parameters_[0]));
    using Weak = decltype(torch::autograd::AutogradMeta::grad_accumulator_);
    std::vector<Strong> accumulators;
    for (const at::Tensor& parameter : parameters_) {
      accumulators.push_back(variables::try_get_grad_accumulator(parameter));
      variables::set_grad_accumulator(parameter, Weak(Strong()));
    }
    const auto restore = c10::make_scope_exit([&] {
      for (size_t i = 0; i < parameters_.size(); ++i)
        variables::set_grad_accumulator(parameters_[i], Weak(accumulators[i]));
    });
    const StepResult result = forward(batch);
    torch::autograd::backward({result.loss * factor_}, {}, /*retain_graph=*/false, /*create_graph=*/false, parameters_);
    return detached(result);
  }

  /// Runs `work` on the stream of the captures, in order with the current one.
  void run_aside(const std::function<void()>& work) {
    if (!side_stream_) side_stream_ = c10::impl::VirtualGuardImpl(device().type()).getStreamFromGlobalPool(device());
    training::run_on_stream(*side_stream_, work);
  }

  /// The first call loads libraries and fills caches, which a capture cannot. On the side stream, its activations share
  /// no block of memory with the optimizer's state, so they can all be given back.
  StepResult warm_up(const Batch& batch) {
    empty_cache();  // The side stream cannot use what another has cached.
    const Batch placed = batch.to(device());
    StepResult result;
    run_aside([&] { result = run_on_one_stream(placed); });
    const c10::Stream current = c10::impl::VirtualGuardImpl(device().type()).getStream(device());
    for (const at::Tensor& gradient : gradients()) {
      if (!gradient.defined()) continue;
      TORCH_CHECK_VALUE(!gradient.is_sparse(), "CapturedStep: gradients must be dense, but one of shape ",
                        gradient.sizes(), " is not");
      gradient.record_stream(current);
    }
    is_warm_ = true;
    return cloned(result);
  }

  /// A capture runs nothing, so the parameters have the same gradients afterwards.
  const Recording& recording_for(const Batch& batch) {
    const TensorVector before = gradients();
    GraphKey key = graph_key(batch, before);
    if (const auto found = recordings_.find(key); found != recordings_.end()) return found->second;
    TORCH_CHECK(recordings_.size() < kMaxGraphs, "the batches need more than ", kMaxGraphs,
                " graphs; pad them to fewer shapes");
    if (recordings_.empty()) empty_cache();
    Recording made{
        batch.map([&](const at::Tensor& input) { return at::empty(input.sizes(), input.options().device(device())); })};
    const auto restore = c10::make_scope_exit([&] { set_gradients(before); });
    if constexpr (backends::kWithCuda) {
      backends::Graph* const sibling = recordings_.empty() ? nullptr : recordings_.begin()->second.graph.get();
      const auto work = [&] { made.result = run_on_one_stream(made.batch); };
      run_aside([&] { made.graph = backends::capture_cuda(work, sibling); });
    }
    made.gradients = gradients();
    for (size_t i = 0; i < before.size(); ++i) {
      if (!before[i].defined()) made.gradients[i] = lent_by(made.graph, made.gradients[i]);
    }
    return recordings_.emplace(std::move(key), std::move(made)).first->second;
  }

  std::function<ModelSnapshot()> take_snapshot_;
  Loss loss_;
  ModelSnapshot snapshot_;   ///< the model as the graphs know it
  TensorVector parameters_;  ///< the parameters that train
  TensorVector buffers_;     ///< by parameter, where its gradient accumulates; undefined until it has had to
  bool captures_ = false;
  bool is_warm_ = false;
  at::Tensor factor_;
  std::optional<c10::Stream> side_stream_;
  std::map<GraphKey, Recording> recordings_;
};

CapturedStep::CapturedStep(const torch::nn::Module& model, Loss loss)
    : state_(std::make_unique<State>([&model] { return ModelSnapshot(model); }, std::move(loss))) {}
CapturedStep::CapturedStep(const std::vector<at::Tensor>& parameters, Loss loss)
    : state_(std::make_unique<State>([parameters] { return ModelSnapshot(parameters); }, std::move(loss))) {}
CapturedStep::CapturedStep(CapturedStep&&) noexcept = default;
CapturedStep& CapturedStep::operator=(CapturedStep&&) noexcept = default;
CapturedStep::~CapturedStep() = default;

StepResult CapturedStep::backward_with_metrics(const Batch& batch, double factor) {
  return state_->backward(batch, factor);
}
void CapturedStep::release() { state_->release(); }
size_t CapturedStep::graphs() const { return state_->graphs(); }

}  // namespace heddle
