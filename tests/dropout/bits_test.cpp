#include <gtest/gtest.h>
#include <heddle/cuda/dropout/bits.h>

#include <array>

namespace heddle::cuda::dropout {
namespace {

TEST(DropoutBits, AThresholdKeepsItsShareOfAllDraws) {
  for (const double rate : {0.0, 1e-4, 0.1, 0.4844, 0.5, 0.51, 0.9, 1.0}) {
    const Threshold threshold = Threshold::for_rate(rate);
    int dropped = 0;
    for (uint32_t draw = 0; draw < 65536; ++draw) dropped += threshold.keeps(draw) ? 0 : 1;
    EXPECT_NEAR(dropped, rate * 65536, rate == 0 || rate == 1 ? 0 : 1.5) << rate;
  }
}

// Returns how often two masks of 512 x 512 agree at a rate of one half, with the second moved by some rows and columns.
double agreement(const Stream& first, const Stream& second, uint32_t rows, uint32_t columns) {
  const Threshold half = Threshold::for_rate(0.5);
  int same = 0;
  for (uint32_t row = 0; row < 512; ++row) {
    for (uint32_t column = 0; column < 512; ++column) {
      same += keeps(first, half, row, column) == keeps(second, half, row + rows, column + columns) ? 1 : 0;
    }
  }
  return same / (512.0 * 512.0);
}

constexpr double kFiveSigmas = 0.005;

TEST(DropoutBits, NeighboursAreIndependent) {
  const Stream stream(7, 3);
  for (const auto [rows, columns] :
       std::to_array<std::array<uint32_t, 2>>({{0, 1}, {1, 0}, {0, 8}, {8, 0}, {8, 8}, {0, 16}, {16, 0}, {65536, 0}})) {
    EXPECT_NEAR(agreement(stream, stream, rows, columns), 0.5, kFiveSigmas) << rows << ", " << columns;
  }
}

TEST(DropoutBits, SeedsAndHeadsAreIndependent) {
  constexpr uint64_t kHigh = uint64_t{1} << 32U;
  for (const Stream& other : {Stream(1, 0), Stream(0, 1), Stream(kHigh, 0), Stream(0, kHigh)}) {
    EXPECT_NEAR(agreement(Stream(0, 0), other, 0, 0), 0.5, kFiveSigmas);
  }
}

}  // namespace
}  // namespace heddle::cuda::dropout
