#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <heddle/autograd/saved/ledger.h>
#include <heddle/core/support/tensors.h>

#include <algorithm>

namespace heddle::autograd {
namespace {

// A block's longest chain of recipes has eight. A longer one would restore several blocks at once.
constexpr int kMaxRecipeDepth = 10;

bool is_plain_or_undefined(const at::Tensor& tensor) {
  return !tensor.defined() || (tensor.layout() == at::kStrided && tensor.has_storage() && !tensor.is_inference() &&
                               !at::isTensorSubclassLike(tensor));
}

BufferView view_of(const at::Tensor& tensor, std::shared_ptr<Buffer> buffer) {
  return {std::move(buffer),
          c10::DimVector(tensor.sizes()),
          c10::DimVector(tensor.strides()),
          tensor.storage_offset(),
          tensor.dtype(),
          tensor.key_set(),
          tensor.requires_grad()};
}

std::vector<std::shared_ptr<Buffer>> living_among(const std::vector<std::weak_ptr<Buffer>>& buffers) {
  std::vector<std::shared_ptr<Buffer>> living;
  for (const std::weak_ptr<Buffer>& buffer : buffers) {
    if (std::shared_ptr<Buffer> strong = buffer.lock()) living.push_back(std::move(strong));
  }
  return living;
}

}  // namespace

/// Rides on the one empty tensor that a node saves, so that autograd frees it as it would free the tensors.
struct Ledger::Receipt : c10::BackendMeta {
  std::shared_ptr<Ledger> ledger;
  std::vector<BufferView> views;
};

Ledger*& Ledger::current() {
  thread_local Ledger* ledger = nullptr;
  return ledger;
}

Ledger* Ledger::recording() { return c10::GradMode::is_enabled() ? current() : nullptr; }

int64_t Ledger::piece_bytes() { return current() != nullptr ? current()->limits_.piece_bytes : 0; }

std::shared_ptr<Buffer> Ledger::find(const at::Tensor& tensor) const {
  const auto entry = by_storage_.find(tensor.storage().unsafeGetStorageImpl());
  const std::shared_ptr<Buffer> buffer = entry != by_storage_.end() ? entry->second.lock() : nullptr;
  return buffer && buffer->is_unchanged() ? buffer : nullptr;
}

std::shared_ptr<Buffer> Ledger::find_or_add(const at::Tensor& tensor) {
  if (std::shared_ptr<Buffer> known = find(tensor)) return known;
  in_use_.push_back(std::make_shared<Buffer>(tensor, host_->current_stream()));
  by_storage_[tensor.storage().unsafeGetStorageImpl()] = in_use_.back();
  return in_use_.back();
}

std::vector<at::Tensor> Ledger::save(const std::vector<at::Tensor>& tensors) {
  if (!std::ranges::all_of(tensors, is_plain_or_undefined)) return tensors;
  const std::scoped_lock lock(mutex_);
  const auto receipt = c10::make_intrusive<Receipt>();
  receipt->ledger = shared_from_this();
  for (const at::Tensor& tensor : tensors) {
    const BufferView& view =
        receipt->views.emplace_back(tensor.defined() ? view_of(tensor, find_or_add(tensor)) : BufferView());
    if (!view.buffer) continue;
    view.buffer->is_saved = true;
    view.buffer->storage = tensor.storage();
  }
  const at::Tensor carrier = at::empty({0});
  carrier.unsafeGetTensorImpl()->set_backend_meta(receipt);
  return {carrier};
}

void Ledger::offer(Cost cost, const std::vector<at::Tensor>& arguments, const std::vector<at::Tensor>& results,
                   Recipe::Function function) {
  if (cost > limits_.dearest || !std::ranges::all_of(arguments, is_plain_or_undefined)) return;
  const std::scoped_lock lock(mutex_);
  const auto recipe = std::make_shared<Recipe>(Recipe{std::move(function)});
  int depth = 1;
  for (const at::Tensor& argument : arguments) {
    const BufferView& view =
        recipe->arguments.emplace_back(argument.defined() ? view_of(argument, find(argument)) : BufferView());
    if (!argument.defined()) continue;
    if (!view.buffer || (!view.buffer->is_saved && !view.buffer->recipe)) return;
    if (!view.buffer->is_saved) cost = std::max(cost, view.buffer->cost);
    depth = std::max(depth, view.buffer->depth + 1);
  }
  if (depth > kMaxRecipeDepth) return;
  for (const at::Tensor& result : results) {
    const bool is_offered = result.defined() && result.dim() > 0 && !is_stand_in(result);
    const std::shared_ptr<Buffer> buffer = is_offered ? find_or_add(result) : nullptr;
    recipe->results.emplace_back(buffer);
    if (!buffer || buffer->cost <= cost) continue;
    buffer->cost = cost;
    buffer->recipe = recipe;
    buffer->result = recipe->results.size() - 1;
    buffer->depth = depth;
  }
}

void Ledger::offer_to_drop(const at::Tensor& tensor) {
  if (!tensor.defined() || !is_plain_or_undefined(tensor)) return;
  const std::scoped_lock lock(mutex_);
  if (const std::shared_ptr<Buffer> buffer = find(tensor)) buffer->cost = Cost::kNothing;
}

// No later operation can be given a storage that only the ledger holds, or that has been freed.
void Ledger::count_released_buffers() {
  std::erase_if(in_use_, [&](const std::shared_ptr<Buffer>& buffer) {
    if (buffer->identity.use_count() > (buffer->is_saved ? 1 : 0)) return false;
    by_storage_.erase(buffer->identity._unsafe_get_target());
    if (buffer->is_saved && buffer->device == limits_.device) counted_.emplace_back(buffer);
    return true;
  });
}

void Ledger::make_room() {
  const std::scoped_lock lock(mutex_);
  count_released_buffers();
  std::vector<std::shared_ptr<Buffer>> buffers = living_among(counted_);
  int64_t excess = -limits_.bytes;
  for (const std::shared_ptr<Buffer>& buffer : buffers) excess += buffer->bytes;
  const auto rank_of = [&](const std::shared_ptr<Buffer>& buffer) {
    const bool leaves_early = limits_.offloads && limits_.prefers_offloading && buffer->cost == Cost::kNotRecomputed;
    return std::pair(leaves_early ? Cost::kElementwise : buffer->cost, leaves_early);
  };
  while (excess > 0) {
    const auto cheapest = std::ranges::min_element(buffers, {}, rank_of);
    if ((*cheapest)->cost == Cost::kNotRecomputed && !limits_.offloads) break;
    excess -= (*cheapest)->bytes;
    evict(*cheapest);
    buffers.erase(cheapest);
  }
  counted_.assign(buffers.begin(), buffers.end());

  size_t leaving = 0;
  for (const std::unique_ptr<Transit>& transit : leaving_) leaving += transit->storage().nbytes();
  for (; std::cmp_greater(leaving, bytes_in_transit()); leaving_.pop_front()) {
    leaving -= leaving_.front()->storage().nbytes();
  }
}

void Ledger::evict(const std::shared_ptr<Buffer>& buffer) {
  if (buffer->cost == Cost::kNotRecomputed) {
    const HostCopy copy = host_->allocate(buffer->bytes);
    leaving_.push_back(host_->send(buffer->storage, buffer->stream, copy));
    buffer->on_host = copy;
    offloaded_.emplace_back(buffer);
    largest_offloaded_ = std::max(largest_offloaded_, buffer->bytes);
  }
  buffer->storage = {};
  tally_.at(static_cast<size_t>(buffer->cost)) += buffer->bytes;
}

Ledger::Tally Ledger::close() {
  const std::scoped_lock lock(mutex_);
  in_use_.clear();
  by_storage_.clear();
  counted_.clear();
  leaving_.clear();
  return tally_;
}

std::vector<at::Tensor> Ledger::restore_saved(std::vector<at::Tensor> saved) {
  const auto* const receipt = saved.size() == 1 && saved[0].defined()
                                  ? dynamic_cast<const Receipt*>(saved[0].unsafeGetTensorImpl()->get_backend_meta())
                                  : nullptr;
  if (receipt == nullptr) return saved;
  TORCH_CHECK(!c10::GradMode::is_enabled(), "what is computed under an ActivationBudget has no second derivative");
  Ledger& ledger = *receipt->ledger;
  const std::scoped_lock lock(ledger.mutex_);
  std::vector<at::Tensor> tensors;
  tensors.reserve(receipt->views.size());
  for (const BufferView& view : receipt->views) tensors.push_back(ledger.restore(view));
  ledger.prefetch();
  return tensors;
}

at::Tensor Ledger::restore(const BufferView& view) {
  if (!view.buffer) return {};
  TORCH_CHECK(!view.buffer->is_saved || view.buffer->is_unchanged(), "a tensor of shape ", at::IntArrayRef(view.sizes),
              " that the backward pass needs has been modified by an inplace operation");
  c10::Storage storage = restore(*view.buffer);
  if (!storage) return {};
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), view.keys, view.type);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes, view.strides, view.offset);
  if (view.requires_grad) tensor.set_requires_grad(true);
  return tensor;
}

c10::Storage Ledger::restore(Buffer& buffer) {
  if (!buffer.storage && buffer.on_host) {
    if (!buffer.arrival) buffer.arrival = host_->fetch(*buffer.on_host, buffer.bytes);
    buffer.arrival->precede(host_->current_stream());
    buffer.storage = std::exchange(buffer.arrival, nullptr)->storage();
  }
  return buffer.storage || !buffer.recipe ? buffer.storage : recompute(buffer);
}

c10::Storage Ledger::recompute(Buffer& buffer) {
  const Recipe& recipe = *buffer.recipe;
  std::vector<at::Tensor> arguments;
  arguments.reserve(recipe.arguments.size());
  for (const BufferView& view : recipe.arguments) arguments.push_back(restore(view));
  if (buffer.storage) return buffer.storage;  // An argument's recipe has made this buffer too.

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const std::vector<at::Tensor> results = recipe.function(arguments);
  for (size_t i = 0; i < results.size(); ++i) {
    const std::shared_ptr<Buffer> made = recipe.results[i].lock();
    if (!made) continue;
    TORCH_INTERNAL_ASSERT(std::cmp_equal(results[i].storage().nbytes(), made->bytes));
    if (made->is_saved && !made->storage && !made->on_host) made->storage = results[i].storage();
  }
  return results[buffer.result].storage();
}

// A backward pass reads buffers in about the reverse of the order in which they were saved.
void Ledger::prefetch() {
  std::vector<std::shared_ptr<Buffer>> arriving = living_among(arriving_);
  std::erase_if(arriving, [](const std::shared_ptr<Buffer>& buffer) { return !buffer->arrival; });
  int64_t room = bytes_in_transit();
  for (const std::shared_ptr<Buffer>& buffer : arriving) room -= buffer->bytes;
  for (; !offloaded_.empty(); offloaded_.pop_back()) {
    const std::shared_ptr<Buffer> buffer = offloaded_.back().lock();
    if (!buffer || buffer->storage || !buffer->on_host) continue;
    if (buffer->bytes > room) break;
    room -= buffer->bytes;
    buffer->arrival = host_->fetch(*buffer->on_host, buffer->bytes);
    arriving.push_back(buffer);
  }
  arriving_.assign(arriving.begin(), arriving.end());
}

}  // namespace heddle::autograd
