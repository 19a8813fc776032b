#pragma once

#include <heddle/tests/support/targets.h>

namespace heddle::testing {

/// Runs `body` on each of `size` ranks. On the CPU they are threads, so `body` must leave the generators alone. On a
/// GPU they are copies of this program that run the current test up to here, and talk by NCCL. Call it once in a test.
void on_ranks(const Target& target, int size, const std::function<void(const Ranks&)>& body);

}  // namespace heddle::testing
