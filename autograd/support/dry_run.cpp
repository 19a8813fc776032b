#include <heddle/autograd/support/dry_run.h>

namespace heddle::autograd {

std::optional<c10::DeviceType>& dry_run_device() {
  thread_local std::optional<c10::DeviceType> device;
  return device;
}

}  // namespace heddle::autograd
