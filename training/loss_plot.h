#pragma once

#include <heddle/core/api.h>

#include <cstdint>
#include <string>
#include <vector>

namespace heddle {

struct LossPoint {
  int64_t step;
  double loss;
};

/// Returns an SVG plot of the training loss as a line, and the held-out loss as dots. Losses that are not finite are
/// left out.
HEDDLE_API std::string plot_losses(std::vector<LossPoint> training, std::vector<LossPoint> held_out);

}  // namespace heddle
