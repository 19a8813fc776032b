#include <heddle/examples/finetune/run/memory.h>
#include <heddle/examples/finetune/run/memory_report.h>
#include <heddle/examples/support/memory.h>
#include <heddle/training/autocast.h>
#include <heddle/training/gpu_memory.h>

#include <cstdlib>
#include <numeric>

namespace heddle::finetune {
namespace {

constexpr int64_t kMebibyte = 1LL << 20;

// What a GPU holds beside LibTorch's allocator: the CUDA context with the kernels' code, NCCL's buffers, and the page
// tables of the pinned host memory, which take 8 bytes for each 4 KiB.
int64_t bytes_beside_allocator(const MemoryLimit& limit, const ActivationSavings& savings) {
  constexpr int64_t kContext = 768 * kMebibyte;
  constexpr int64_t kNccl = 768 * kMebibyte;
  const int64_t page_tables = savings.offloaded / 512;
  return limit.device == at::kCUDA ? kContext + (limit.ranks > 1 ? kNccl : 0) + page_tables : 0;
}

// Returns one of the numbers that torchrun gives its processes.
int64_t launcher_number(const char* name, int64_t otherwise) {
  const char* const text = std::getenv(name);
  return text != nullptr ? std::strtoll(text, nullptr, 10) : otherwise;
}

int64_t ranks_on_this_machine(int64_t ranks) {
  return std::clamp<int64_t>(launcher_number("LOCAL_WORLD_SIZE", ranks), 1, ranks);
}

double share_of_host(const MemoryPlan& plan) {
  return static_cast<double>(plan.host_bytes) / programs::physical_memory();
}

ActivationBudgetOptions budget_of(const MemoryPlan& plan) { return plan.budget.value_or(ActivationBudgetOptions()); }

// Ranks a plan by the slowest way in which it saves memory.
int dearest_way_of(const MemoryPlan& plan) {
  const ActivationSavings& savings = plan.savings;
  if (savings.offloaded > 0) return 3;
  if (savings.attention > 0) return 2;
  return savings.gemms > 0 ? 1 : 0;
}

class Planner {
 public:
  Planner(const RunConfig& config, const MemoryLimit& limit)
      : config_(config), limit_(limit), rehearsal_(config, limit.device, limit.ranks, limit.bytes) {}

  /// Returns the fastest plan that fits, or else the smallest.
  MemoryPlan best(Checkpointing mode) {
    if (mode == Checkpointing::kAlways) return in_largest_pieces({.offloads = false, .recomputes_attention = true});
    MemoryPlan saving_all = plan_under(std::nullopt);
    if (mode == Checkpointing::kNever || fits(saving_all)) return saving_all;
    const bool offloads = limit_.device == at::kCUDA;
    const MemoryPlan least = in_largest_pieces({.offloads = offloads});
    MemoryPlan plan = with_largest_budget(least);
    // A run that must offload anyway gains by offloading all that it can, which leaves room for projections.
    if (plan.savings.offloaded > 0 && fits(least) && share_of_host(least) <= 1.0 / 3) {
      return with_largest_budget(least, /*prefers_offloading=*/true);
    }
    // Pinned memory cannot be swapped out, and the rest of the machine needs some.
    if (offloads ? plan.savings.offloaded == 0 || share_of_host(plan) <= 0.75 : fits(plan)) return plan;
    return with_largest_budget(in_largest_pieces({.offloads = offloads, .recomputes_attention = true}));
  }

  [[nodiscard]] bool fits(const MemoryPlan& plan) const { return plan.bytes <= limit_.bytes; }

 private:
  /// Adds the libraries' workspaces, and the gaps that the allocator leaves between activations, which are wider under
  /// a budget. It maps pages of 20 MiB, so a budget's gaps are wide in a small run too.
  [[nodiscard]] int64_t held_for(int64_t tensors, bool has_budget, const ActivationSavings& savings) const {
    constexpr int64_t kWorkspaces = 64 * kMebibyte;
    const int64_t activations = std::max<int64_t>(tensors - rehearsal_.state().total(), 0);
    // The host's memory also serves the rest of the machine.
    if (limit_.device != at::kCUDA) return tensors + (activations / 4);
    constexpr int64_t kLeastGaps = 256 * kMebibyte;
    const int64_t gaps = has_budget ? std::max(activations / 16, kLeastGaps) : activations / 32;
    return tensors + gaps + kWorkspaces + bytes_beside_allocator(limit_, savings);
  }

  /// A model is built on the host, or streamed through it, and is saved a tensor at a time, unless it is sharded.
  [[nodiscard]] int64_t host_bytes_for(const ActivationSavings& savings) const {
    if (limit_.device != at::kCUDA) return 0;
    constexpr int64_t kProcess = 2048 * kMebibyte;
    const StateBytes& state = rehearsal_.state();
    const models::Footprint model = config_.task->model_source().config().footprint();
    const int64_t building = model.is_made_on_host ? std::llround(model.parameters * sizeof(float)) : 0;
    const int64_t saving = std::max(2 * state.largest_tensor, state.as_built > state.weights ? state.as_built : 0);
    return (ranks_on_this_machine(limit_.ranks) * (kProcess + std::max(building, savings.offloaded))) + saving;
  }

  MemoryPlan plan_under(const std::optional<ActivationBudgetOptions>& budget) {
    const PeakBytes peak = rehearsal_.peak_under(budget);
    // A step that fills the GPU is long enough to hide the host's work, so it does without a graph and that one's pool.
    // Several ranks gain more by sending their gradients during the backward pass.
    const bool is_tight = budget && config_.train.activation_checkpointing == Checkpointing::kAuto;
    const bool uses_graph = config_.train.cuda_graph && limit_.device == at::kCUDA && limit_.ranks == 1 && !is_tight &&
                            held_for(peak.with_graph, budget.has_value(), peak.savings) <= limit_.bytes;
    return {limit_,
            budget,
            uses_graph,
            held_for(uses_graph ? peak.with_graph : peak.eager, budget.has_value(), peak.savings),
            host_bytes_for(peak.savings),
            rehearsal_.state(),
            peak.savings};
  }

  MemoryPlan in_largest_pieces(ActivationBudgetOptions budget) {
    constexpr int64_t kLeastPiece = 16 * kMebibyte;
    constexpr int64_t kPiecesAtOnce = 4;  // The MLP's backward pass holds no more, so smaller pieces save no more.
    for (;; budget.piece_bytes /= 2) {
      MemoryPlan plan = plan_under(budget);
      if (fits(plan) || budget.piece_bytes <= kLeastPiece ||
          plan.bytes - limit_.bytes > kPiecesAtOnce * budget.piece_bytes)
        return plan;
    }
  }

  /// At its limit, a GPU's allocator still finds room: it unmaps its gaps and maps them again elsewhere. But that waits
  /// for the GPU and can cost a sixth of a step's time, so a budget leaves this much more room for gaps, if it can.
  [[nodiscard]] int64_t headroom() const {
    constexpr int64_t kPartsOfLimit = 12;
    return limit_.device == at::kCUDA ? std::min(limit_.bytes / kPartsOfLimit, 1024 * kMebibyte) : 0;
  }

  /// Returns what a GPU will probably hold, given what `held_for` allows. In a large run the gaps take all but about
  /// 400 MiB of the headroom, and in a small one less than they are allowed.
  [[nodiscard]] int64_t expected_from(int64_t allowed) const {
    return allowed + std::max(headroom() - (400 * kMebibyte), -128 * kMebibyte);
  }

  /// Brings two plans' budgets together by bisection. `holds` is true of `low`'s, and is taken to be false of `high`'s.
  void bisect(MemoryPlan& low, MemoryPlan& high, const std::function<bool(const MemoryPlan&)>& holds) {
    constexpr int64_t kPartsOfLimit = 128;
    while (budget_of(high).bytes - budget_of(low).bytes > limit_.bytes / kPartsOfLimit) {
      ActivationBudgetOptions budget = budget_of(high);
      budget.bytes = std::midpoint(budget_of(low).bytes, budget.bytes);
      const MemoryPlan candidate = plan_under(budget);
      (holds(candidate) ? low : high) = candidate;
    }
  }

  /// Raises a plan's budget from 0 as far as leaves the headroom. The headroom is given up where it alone would take a
  /// dearer way to save memory.
  MemoryPlan with_largest_budget(const MemoryPlan& least, bool prefers_offloading = false) {
    if (!fits(least)) return least;
    ActivationBudgetOptions all = budget_of(least);
    all.bytes = limit_.bytes - least.state.weights - least.state.optimizer;
    all.prefers_offloading = prefers_offloading;
    MemoryPlan tight = least;
    MemoryPlan too_large{.budget = all};
    bisect(tight, too_large, [&](const MemoryPlan& plan) { return fits(plan); });
    if (headroom() == 0) return tight;

    const auto is_dearer = [dearest = dearest_way_of(tight)](const MemoryPlan& plan) {
      return dearest_way_of(plan) > dearest;
    };
    MemoryPlan roomy = least;
    bisect(roomy, tight,
           [&](const MemoryPlan& plan) { return plan.bytes + headroom() <= limit_.bytes || is_dearer(plan); });
    MemoryPlan chosen = is_dearer(roomy) ? tight : roomy;
    chosen.bytes = std::min(expected_from(chosen.bytes), limit_.bytes);
    return chosen;
  }

  const RunConfig& config_;
  MemoryLimit limit_;
  Rehearsal rehearsal_;
};

MemoryLimit given_limit(double gibibytes, int64_t ranks) {
  return {at::kCUDA, std::llround(gibibytes * 1024 * kMebibyte), ranks, /*is_given=*/true};
}

}  // namespace

MemoryLimit memory_limit_on(at::Device device, const TrainConfig& train, int64_t ranks) {
  if (device.is_cpu()) return {at::kCPU, std::llround(programs::memory_limit()) / ranks_on_this_machine(ranks), ranks};
  if (train.precision == "float8") require_float8(device);
  const std::optional<int64_t> free = free_gpu_memory(device);
  TORCH_CHECK(free || !train.memory_gib, "train.memory_gib needs a build with the CUDA toolkit, which can enforce it");
  constexpr int64_t kUnknown = 1LL << 40;
  const MemoryLimit of_card{at::kCUDA, free.value_or(kUnknown), ranks};
  return train.memory_gib ? std::ranges::min(given_limit(*train.memory_gib, ranks), of_card, {}, &MemoryLimit::bytes)
                          : of_card;
}

MemoryLimit memory_limit_to_plan_for(const TrainConfig& train, int64_t ranks) {
  if (train.memory_gib && train.device != "cpu") return given_limit(*train.memory_gib, ranks);
  return memory_limit_on(choose_device(train.device, "train.device"), train, ranks);
}

MemoryPlan plan_memory(const RunConfig& config, const MemoryLimit& limit) {
  const Checkpointing mode = config.train.activation_checkpointing;
  Planner planner(config, limit);
  const MemoryPlan plan = planner.best(mode);
  if (!planner.fits(plan)) {
    const MemoryPlan least = mode == Checkpointing::kAuto ? plan : planner.best(Checkpointing::kAuto);
    refuse_for_memory(config, plan, /*auto_fits=*/planner.fits(least));
  }
  require_host_memory(config, plan);
  return plan;
}

void require_room(const RunConfig& config, int64_t ranks) {
  at::Device device = choose_device(config.train.device, "train.device");
  if (device.is_cuda() && !device.has_index()) {
    device = choose_device(c10::str("cuda:", launcher_number("LOCAL_RANK", 0)), "the GPU of LOCAL_RANK");
  }
  plan_memory(config, memory_limit_on(device, config.train, std::max(ranks, launcher_number("WORLD_SIZE", 1))));
}

void enforce_limit(const MemoryPlan& plan, at::Device device) {
  const MemoryLimit& limit = plan.limit;
  const int64_t of_allocator = limit.bytes - bytes_beside_allocator(limit, plan.savings);
  limit_gpu_memory(device, limit.is_given ? of_allocator : std::numeric_limits<int64_t>::max());
}

}  // namespace heddle::finetune
