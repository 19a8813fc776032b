#include <c10/core/impl/VirtualGuardImpl.h>
#include <heddle/autograd/saved/ledger.h>
#include <heddle/training/activation_budget.h>

namespace heddle {

ActivationBudget::ActivationBudget(c10::Device device, const ActivationBudgetOptions& options)
    : device_(device.is_cpu() ? c10::Device(at::kCPU) : device), options_(options) {
  TORCH_CHECK_VALUE(device.is_cpu() || device.is_cuda(),
                    "ActivationBudget: the device must be the CPU or a GPU, but is ", device);
  TORCH_CHECK_VALUE(options.bytes >= 0, "ActivationBudget: bytes must be at least 0, but is ", options.bytes);
  TORCH_CHECK_VALUE(options.piece_bytes > 0, "ActivationBudget: piece_bytes must be positive, but is ",
                    options.piece_bytes);
  if (device.is_cuda() && !device.has_index()) device_ = c10::impl::VirtualGuardImpl(at::kCUDA).getDevice();
  host_ = std::make_shared<autograd::HostMemory>(device_);
}

ActivationBudget::Guard::Guard(ActivationBudget& budget) : budget_(budget), outer_(autograd::Ledger::current()) {
  const ActivationBudgetOptions& options = budget.options_;
  const autograd::Ledger::Limits limits{
      .device = budget.device_,
      .bytes = options.bytes,
      .dearest = options.recomputes_attention ? autograd::Cost::kAttention : autograd::Cost::kGemm,
      .offloads = options.offloads.value_or(budget.device_.is_cuda()),
      .prefers_offloading = options.prefers_offloading,
      .piece_bytes = options.piece_bytes};
  ledger_ = std::make_shared<autograd::Ledger>(limits, budget.host_);
  autograd::Ledger::current() = ledger_.get();
}

ActivationBudget::Guard::~Guard() {
  autograd::Ledger::current() = outer_;
  const auto [unneeded, elementwise, gemms, attention, offloaded] = ledger_->close();
  budget_.savings_ = {unneeded + elementwise, gemms, attention, offloaded};
}

}  // namespace heddle
