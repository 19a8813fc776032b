#include <heddle/autograd/support/function.h>
#include <heddle/training/distributed/heartbeat.h>
#include <heddle/training/distributed/mailbox.h>
#include <heddle/training/distributed/process_groups.h>
#include <heddle/training/distributed/rendezvous.h>
#include <heddle/training/distributed/transfer.h>
#include <heddle/training/ranks.h>
#include <torch/cuda.h>

#include <charconv>
#include <set>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace heddle {

struct Ranks::State {
  at::Device device = at::kCPU;
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  bool owns_group = false;
  std::unique_ptr<training::Mailbox> mailbox;
  std::unique_ptr<training::Heartbeat> heartbeat;
  std::set<std::string> agreed;  ///< what `require_same_once` has checked

  State() = default;
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    heartbeat.reset();
    if (!owns_group) return;
    if (std::uncaught_exceptions() == 0) {
      group->shutdown();
      return;
    }
    group->abort();
    // Destroying it would wait for NCCL's watchdog, which sleeps for a minute after an error and then kills the
    // process.
    if (device.is_cuda()) std::ignore = group.release();
  }
};

namespace {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != 0 ? std::optional<std::string>(value) : std::nullopt;
}

int number_in(const char* name, int lowest, int highest) {
  const std::string text = variable(name).value_or("");
  int number = 0;
  const auto [end, fault] = std::from_chars(text.data(), text.data() + text.size(), number);
  TORCH_CHECK_VALUE(fault == std::errc() && end == text.data() + text.size() && number >= lowest && number <= highest,
                    "Ranks: the environment variable ", name, " must be a number from ", lowest, " to ", highest,
                    ", but is '", text, "'");
  return number;
}

at::Device device_of_rank(at::Device device, int rank) {
  if (!device.is_cuda() || device.has_index()) return device;
  const int gpus = static_cast<uint8_t>(torch::cuda::device_count());
  const int index = variable("LOCAL_RANK") ? number_in("LOCAL_RANK", 0, INT_MAX) : rank % std::max(gpus, 1);
  TORCH_CHECK_VALUE(index < gpus, "Ranks: rank ", rank, " needs GPU ", index, ", but LibTorch sees ", gpus, " GPUs");
  return {at::kCUDA, static_cast<at::DeviceIndex>(index)};
}

c10::intrusive_ptr<c10d::Store> join(int rank, int size, std::chrono::seconds timeout) {
  const auto to_join = std::max<std::chrono::seconds>(timeout, std::chrono::minutes(5));
  constexpr std::chrono::hours kToWork{24 * 7};  // the heartbeat tells a slow rank from a dead one
  const c10d::TCPStoreOptions options{
      .port = static_cast<uint16_t>(variable("MASTER_PORT") ? number_in("MASTER_PORT", 1, 65535)
                                                            : c10d::TCPStoreOptions::kDefaultPort),
      .isServer = rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True",
      .waitWorkers = false,
      .timeout = to_join};
  auto store = training::meet(
      c10::make_intrusive<c10d::TCPStore>(variable("MASTER_ADDR").value_or("127.0.0.1"), options), rank, size, to_join);
  store->setTimeout(kToWork);
  return store;
}

Group make_group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, at::Device device,
                 std::chrono::seconds timeout) {
  using Type = c10d::ProcessGroup::BackendType;
  TORCH_CHECK_VALUE(rank >= 0 && rank < size, "Ranks: rank must be from 0 to ", size - 1, ", but is ", rank);
  TORCH_CHECK_VALUE(device.is_cpu() || (device.is_cuda() && device.has_index()),
                    "Ranks: device must be cpu or cuda:N, but is ", device);
  TORCH_CHECK_VALUE(timeout.count() > 0, "Ranks: timeout must be positive, but is ", timeout.count(), " s");
  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, rank, size);
  group->setBackend(at::kCPU, Type::CUSTOM, training::store_backend(store, rank, size));
  group->setDefaultBackend(device.is_cpu() ? Type::CUSTOM : Type::NCCL);
  if (device.is_cpu()) return group;
#ifdef HEDDLE_WITH_NCCL
  group->setBackend(at::kCUDA, Type::NCCL, training::nccl_backend(store, rank, size, device, timeout));
  return group;
#else
  TORCH_CHECK(false,
              "Ranks: several GPUs need a build with CUDA kernels and NCCL; configuring says what this one lacks");
#endif
}

struct ExchangePasses {
  struct Members : torch::CustomClassHolder {
    explicit Members(Ranks given) : ranks(std::move(given)) {}

    Ranks ranks;
  };

  static autograd::Tensors forward(autograd::Context& context, const std::pair<Ranks, at::Tensor>& call) {
    context.saved_data["ranks"] = c10::IValue::make_capsule(c10::make_intrusive<Members>(call.first));
    return {training::Transfer::all_to_all(call.first, call.second).finish()};
  }

  // The exchange is its own inverse, and so its own transpose.
  static autograd::Tensors backward(const autograd::Backward& state) {
    if (!state.incoming[0].defined()) return {at::Tensor()};
    const auto members = c10::static_intrusive_pointer_cast<Members>(state.context.saved_data.at("ranks").toCapsule());
    return {members->ranks.exchange(state.incoming[0])};
  }
};

}  // namespace

Ranks::Ranks() : state_(std::make_shared<State>()) {}

Ranks::Ranks(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, at::Device device,
             std::chrono::seconds timeout)
    : Ranks(make_group(store, rank, size, device, timeout), device) {
  state_->owns_group = true;
}

Ranks::Ranks(Group group, at::Device device) : Ranks() {
  TORCH_CHECK_VALUE(group && group->getStore(), "Ranks: the process group must have a store");
  state_->device = device;
  state_->mailbox =
      std::make_unique<training::Mailbox>(group->getStore(), "heddle/bytes", group->getRank(), group->getSize());
  state_->group = std::move(group);
}

Ranks Ranks::from_environment(at::Device device, std::chrono::seconds timeout) {
  const int size = variable("WORLD_SIZE") ? number_in("WORLD_SIZE", 1, INT_MAX) : 1;
  if (size == 1) {
    Ranks alone;
    alone.state_->device = device;
    return alone;
  }
  const int rank = number_in("RANK", 0, size - 1);
  const c10::intrusive_ptr<c10d::Store> store = join(rank, size, timeout);
  auto heartbeat = std::make_unique<training::Heartbeat>(store, rank, size);
  Ranks ranks(store, rank, size, device_of_rank(device, rank), timeout);
  ranks.state_->heartbeat = std::move(heartbeat);
  return ranks;
}

int Ranks::rank() const { return group() ? group()->getRank() : 0; }
int Ranks::size() const { return group() ? group()->getSize() : 1; }
at::Device Ranks::device() const { return state_->device; }
const Group& Ranks::group() const { return state_->group; }

at::Tensor Ranks::sum(const at::Tensor& tensor) const {
  std::vector tensors{tensor.detach().clone(at::MemoryFormat::Contiguous)};
  if (group()) group()->allreduce(tensors)->wait();
  return tensors[0];
}

void Ranks::broadcast(const at::Tensor& tensor) const {
  if (!group()) return;
  std::vector tensors{tensor.detach().contiguous()};
  group()->broadcast(tensors)->wait();
  if (!tensor.is_contiguous()) tensor.detach().copy_(tensors[0]);
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();  // A collective does not say that it wrote.
}

at::Tensor Ranks::exchange(const at::Tensor& parts) const {
  TORCH_CHECK_VALUE(parts.dim() > 0 && parts.size(0) == size(), "Ranks::exchange: parts must be [", size(),
                    ", ...], but is ", parts.sizes());
  return group() ? autograd::Function<ExchangePasses>::run({parts}, std::pair(*this, parts))[0] : parts;
}

std::vector<std::string> Ranks::gather(const std::string& bytes) const {
  if (!group()) return {bytes};
  std::vector<std::string> all(size());
  for (int to = 0; to < size(); ++to) state_->mailbox->send(to, bytes);
  for (int from = 0; from < size(); ++from) all[from] = state_->mailbox->receive(from);
  return all;
}

bool Ranks::any(bool flag) const {
  if (!group()) return flag;
  return state_->mailbox->reduce(flag ? "1" : "0",
                                 [](const std::vector<std::string>& all) { return std::ranges::max(all); }) == "1";
}

void Ranks::require_same(const std::string& what, const std::string& value) const {
  if (!group()) return;
  const std::string fault = state_->mailbox->reduce(value, [](const std::vector<std::string>& all) -> std::string {
    const auto other = std::ranges::find_if(all, [&](const std::string& each) { return each != all[0]; });
    return other == all.end() ? ""
                              : c10::str("rank 0 has ", all[0], " and rank ", other - all.begin(), " has ", *other);
  });
  TORCH_CHECK_VALUE(fault.empty(), what, " must be the same on every rank, but ", fault);
}

void Ranks::require_same_once(const std::string& what, const std::string& value) const {
  if (!group() || state_->agreed.contains(what)) return;
  require_same(what, value);
  state_->agreed.insert(what);
}

}  // namespace heddle
