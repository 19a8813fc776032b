#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <functional>

namespace heddle::training {

/// Runs `work` on another stream, after all that is on its device's current stream and before all that follows there.
inline void run_on_stream(const c10::Stream& side, const std::function<void()>& work) {
  const auto wait_for = [](const c10::Stream& waiting, const c10::Stream& awaited) {
    c10::Event event(awaited.device_type());
    event.record(awaited);
    event.block(waiting);
  };
  const c10::Stream current = c10::impl::VirtualGuardImpl(side.device_type()).getStream(side.device());
  wait_for(side, current);
  const auto join = c10::make_scope_exit([&] { wait_for(current, side); });
  const c10::StreamGuard aside(side);
  work();
}

}  // namespace heddle::training
