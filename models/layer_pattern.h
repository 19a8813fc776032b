#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace heddle::models {

/// The layers of a model that are of some type, such as those with a sliding window. A pattern has no end, since a run
/// may change the number of layers.
class LayerPattern {
 public:
  static constexpr const char* kFull = "full_attention";
  static constexpr const char* kSliding = "sliding_attention";

  /// `period` repeats from layer 0, but holds no layer before `first`. By default the pattern holds none.
  explicit LayerPattern(std::vector<bool> period = {false}, int64_t first = 0)
      : period_(std::move(period)), first_(first) {}

  /// Holds every layer but the one at `place` in each run of `period` layers. A negative place counts from the end.
  static LayerPattern all_but(int64_t place, int64_t period);
  /// Returns the layers that a config.json's `layer_types` give `type`, or `otherwise` if it lacks that key. Throws
  /// unless each of the other `layers` has kFull.
  static LayerPattern read(const nlohmann::json& config, const std::string& type, int64_t layers,
                           const LayerPattern& otherwise);

  [[nodiscard]] bool contains(int64_t layer) const { return layer >= first_ && period_[layer % std::ssize(period_)]; }
  /// Returns `layer_types`, with `type` for the pattern's layers.
  [[nodiscard]] nlohmann::json to_json(const std::string& type, int64_t layers) const;

 private:
  std::vector<bool> period_;
  int64_t first_;
};

}  // namespace heddle::models
