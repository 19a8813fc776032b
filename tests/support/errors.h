#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>

namespace heddle::testing {

inline ::testing::AssertionResult fails_with(const std::function<void()>& action, const std::string& words) {
  try {
    action();
  } catch (const std::exception& error) {
    const std::string message = error.what();
    if (message.find(words) != std::string::npos) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << "the error is: " << message.substr(0, message.find("\nException raised"));
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace heddle::testing

/// Expects the statement to throw an exception whose message holds `words`.
#define EXPECT_FAILS(words, ...) EXPECT_TRUE(::heddle::testing::fails_with([&] { (void)(__VA_ARGS__); }, words))
