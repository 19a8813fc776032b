#include <ATen/TensorOperators.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <heddle/backends/gemm/narrow_copy.h>
#include <heddle/backends/runtime/graph.h>
#include <heddle/backends/runtime/kernels.h>
#include <heddle/training/captured_step.h>
#include <torch/csrc/autograd/autograd.h>

#include <map>
#include <unordered_set>

namespace heddle {
namespace training {

using TensorVector = std::vector<at::Tensor>;

struct StepResults {
  at::Tensor loss;
  TensorVector gradients;  ///< by parameter; undefined where the loss does not depend on it
};

struct Recording {
  TensorVector inputs;
  std::shared_ptr<backends::Graph> graph;
  StepResults results;
};

}  // namespace training

namespace {

using training::Recording;
using training::StepResults;
using training::TensorVector;

std::vector<int64_t> shapes_of(const TensorVector& inputs) {
  std::vector<int64_t> key;
  for (const at::Tensor& input : inputs) {
    key.push_back(input.defined() ? input.dim() : -1);
    if (!input.defined()) continue;
    key.push_back(static_cast<int64_t>(input.scalar_type()));
    key.insert(key.end(), input.sizes().begin(), input.sizes().end());
  }
  return key;
}

// A copy from pageable memory would make the host wait for the GPU.
void copy_input(const at::Tensor& target, const at::Tensor& source) {
  if (source.defined())
    target.copy_(source.is_cpu() ? source.contiguous().pin_memory() : source, /*non_blocking=*/true);
}

// The result's memory goes back to the graphs' pool, where the next capture may use it. So results are valid only until
// any of the graphs is replayed, and many shapes need no more memory than one.
at::Tensor lent_by(const std::shared_ptr<backends::Graph>& graph, const at::Tensor& result) {
  if (!result.defined() || result.numel() == 0) return result;
  return at::from_blob(
      result.data_ptr(), result.sizes(), result.strides(), [graph](void* /*data*/) {}, result.options());
}

void wait_for(const c10::Stream& waiting, const c10::Stream& awaited) {
  c10::Event event(awaited.device_type());
  event.record(awaited);
  event.block(waiting);
}

}  // namespace

class CapturedStep::State {
 public:
  State(const TensorVector& parameters, Loss loss) : all_parameters_(parameters), loss_(std::move(loss)) {
    std::unordered_set<const void*> seen;  // a tied parameter is listed twice
    for (const at::Tensor& parameter : parameters) {
      if (!parameter.requires_grad() || !seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
      parameters_.push_back(parameter);
      TORCH_CHECK_VALUE(parameter.is_leaf() && parameter.device() == device(),
                        "CapturedStep: the parameters must be leaves on one device, but one of shape ",
                        parameter.sizes(), " is not");
    }
    TORCH_CHECK_VALUE(!parameters_.empty(), "CapturedStep: no parameter requires a gradient");
    captures_ = backends::kWithCuda && device().is_cuda();
    if (captures_) factor_ = at::empty({}, at::dtype(at::kFloat).device(device()));
  }

  at::Tensor backward(const TensorVector& inputs, double factor) {
    if (!captures_) return run_as_it_is(inputs, factor);
    const c10::DeviceGuard on_device(device());
    take_back_gradients();
    factor_.fill_(factor);
    if (!is_warm_) return warm_up(inputs);
    const Recording* recording = nullptr;
    try {
      recording = &recording_for(inputs);
    } catch (const c10::Error& error) {
      release();
      at::Tensor loss = run_as_it_is(inputs, factor);  // A fault of the function's own throws again here.
      captures_ = false;
      TORCH_WARN("heddle: the step runs without a CUDA graph, since its capture failed: ",
                 error.what_without_backtrace());
      return loss;
    }
    for (size_t i = 0; i < inputs.size(); ++i) copy_input(recording->inputs[i], inputs[i]);
    for (const at::Tensor& parameter : all_parameters_) backends::gemm::refresh_narrow_copy(parameter);
    recording->graph->replay();
    lent_ = recording->results.gradients;
    accumulate(lent_);
    return recording->results.loss.clone();
  }

  void release() {
    take_back_gradients();
    const bool had_any = side_stream_.has_value();
    recordings_.clear();
    side_stream_.reset();
    if (had_any) empty_cache();
  }

  [[nodiscard]] size_t graphs() const { return recordings_.size(); }

 private:
  [[nodiscard]] at::Device device() const { return parameters_.front().device(); }

  static void empty_cache() {
    if constexpr (backends::kWithCuda) backends::empty_cache_cuda();
  }

  [[nodiscard]] TensorVector on_device(TensorVector inputs) const {
    for (at::Tensor& input : inputs) {
      if (input.defined()) input = input.to(device(), /*non_blocking=*/true);
    }
    return inputs;
  }

  [[nodiscard]] at::Tensor checked_loss(const TensorVector& inputs) const {
    at::Tensor loss = loss_(inputs);
    TORCH_CHECK_VALUE(loss.defined() && loss.numel() == 1 && loss.requires_grad(),
                      "CapturedStep: the function must return one number that depends on the parameters");
    return loss;
  }

  [[nodiscard]] at::Tensor run_as_it_is(const TensorVector& inputs, double factor) const {
    const at::Tensor loss = checked_loss(on_device(inputs));
    (loss * factor).backward();
    return loss.detach();
  }

  /// Runs both passes, and leaves the parameters' own gradients alone.
  [[nodiscard]] StepResults compute(const TensorVector& inputs) const {
    // An accumulator that is still alive, as DataParallel's are, belongs to another stream, which a capture must not
    // touch.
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
    const at::Tensor loss = checked_loss(inputs);
    StepResults results{loss.detach(), torch::autograd::grad({loss * factor_}, parameters_, {}, /*retain_graph=*/false,
                                                             /*create_graph=*/false, /*allow_unused=*/true)};
    // As LibTorch's accumulator does, give each parameter memory of its own, in its own layout.
    std::unordered_set<const void*> seen;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      at::Tensor& gradient = results.gradients[i];
      if (!gradient.defined()) continue;
      TORCH_CHECK_VALUE(!gradient.is_sparse(), "CapturedStep: gradients must be dense, but one of shape ",
                        gradient.sizes(), " is not");
      if (gradient.strides() != parameters_[i].strides() || !seen.insert(gradient.const_data_ptr()).second) {
        gradient = at::empty_like(parameters_[i].detach()).copy_(gradient);
      }
      gradient = gradient.detach();  // `zero_grad` refuses a view.
    }
    return results;
  }

  /// Runs `work` on the stream of the captures, in order with the current one.
  void run_aside(const std::function<void()>& work) {
    const c10::impl::VirtualGuardImpl streams(device().type());
    const c10::Stream current = streams.getStream(device());
    if (!side_stream_) side_stream_ = streams.getStreamFromGlobalPool(device());
    const c10::Stream side = *side_stream_;
    wait_for(side, current);
    const auto join = c10::make_scope_exit([&] { wait_for(current, side); });
    const c10::StreamGuard aside(side);
    work();
  }

  /// The first call loads libraries and fills caches, which a capture cannot. On the side stream, its activations share
  /// no block of memory with the optimizer's state, so they can all be given back.
  at::Tensor warm_up(const TensorVector& inputs) {
    const TensorVector placed = on_device(inputs);
    StepResults results;
    run_aside([&] { results = compute(placed); });
    const c10::Stream current = c10::impl::VirtualGuardImpl(device().type()).getStream(device());
    for (const at::Tensor& gradient : results.gradients) {
      if (gradient.defined()) gradient.record_stream(current);
    }
    lent_ = results.gradients;
    accumulate(lent_);
    is_warm_ = true;
    return results.loss.clone();
  }

  const Recording& recording_for(const TensorVector& inputs) {
    std::vector<int64_t> key = shapes_of(inputs);
    if (const auto found = recordings_.find(key); found != recordings_.end()) return found->second;
    TORCH_CHECK(recordings_.size() < kMaxGraphs, "the inputs have more than ", kMaxGraphs,
                " shapes; pad them to fewer");
    if (recordings_.empty()) empty_cache();
    Recording made;
    for (const at::Tensor& input : inputs) {
      made.inputs.push_back(input.defined() ? at::empty(input.sizes(), input.options().device(device())) : input);
    }
    for (const at::Tensor& parameter : all_parameters_) backends::gemm::refresh_narrow_copy(parameter);
    if constexpr (backends::kWithCuda) {
      backends::Graph* const sibling = recordings_.empty() ? nullptr : recordings_.begin()->second.graph.get();
      run_aside([&] { made.graph = backends::capture_cuda([&] { made.results = compute(made.inputs); }, sibling); });
    }
    made.results.loss = lent_by(made.graph, made.results.loss);
    for (at::Tensor& gradient : made.results.gradients) gradient = lent_by(made.graph, gradient);
    return recordings_.emplace(std::move(key), std::move(made)).first->second;
  }

  /// A parameter without a gradient gets the result itself, which costs no pass over memory.
  void accumulate(const TensorVector& gradients) const {
    TensorVector sums;
    TensorVector terms;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      at::Tensor& own = parameters_[i].mutable_grad();
      if (!own.defined()) {
        own = gradients[i];
      } else if (gradients[i].defined()) {
        sums.push_back(own);
        terms.push_back(gradients[i]);
      }
    }
    if (!sums.empty()) at::_foreach_add_(sums, terms);
  }

  /// Copies the gradients that still lie in a graph's memory, before that is written again.
  void take_back_gradients() {
    for (size_t i = 0; i < lent_.size(); ++i) {
      at::Tensor& own = parameters_[i].mutable_grad();
      if (own.defined() && own.is_same(lent_[i])) own = own.clone();
    }
    lent_.clear();
  }

  TensorVector all_parameters_;
  TensorVector parameters_;  ///< those that train
  Loss loss_;
  bool captures_ = false;
  bool is_warm_ = false;
  at::Tensor factor_;
  std::optional<c10::Stream> side_stream_;
  std::map<std::vector<int64_t>, Recording> recordings_;
  TensorVector lent_;  ///< the last call's results
};

CapturedStep::CapturedStep(const std::vector<at::Tensor>& parameters, Loss loss)
    : state_(std::make_unique<State>(parameters, std::move(loss))) {}
CapturedStep::CapturedStep(CapturedStep&&) noexcept = default;
CapturedStep& CapturedStep::operator=(CapturedStep&&) noexcept = default;
CapturedStep::~CapturedStep() = default;

at::Tensor CapturedStep::backward(const std::vector<at::Tensor>& inputs, double factor) {
  return state_->backward(inputs, factor);
}
void CapturedStep::release() { state_->release(); }
size_t CapturedStep::graphs() const { return state_->graphs(); }

}  // namespace heddle
