#include <heddle/models/layer_pattern.h>
#include <heddle/models/settings.h>

namespace heddle::models {

LayerPattern LayerPattern::all_but(int64_t place, int64_t period) {
  std::vector<bool> layers(std::min(period, kMaxLayers + 1), true);
  layers.at(place < 0 ? std::ssize(layers) + place : place) = false;
  return LayerPattern(layers);
}

LayerPattern LayerPattern::read(const nlohmann::json& config, const std::string& type, int64_t layers,
                                const LayerPattern& otherwise) {
  const nlohmann::json types = config.value("layer_types", nlohmann::json());
  if (types.is_null()) return otherwise;
  TORCH_CHECK(types.is_array() && std::ssize(types) == layers,
              "the pretrained model's layer_types must have an entry for each of its ", layers, " layers");
  std::vector<bool> period;
  for (const nlohmann::json& given : types) {
    require_setting({{"layer_types", given}}, "layer_types", nlohmann::json::array({kFull, type}));
    period.push_back(given == type);
  }
  return LayerPattern(period);
}

nlohmann::json LayerPattern::to_json(const std::string& type, int64_t layers) const {
  nlohmann::json types;
  for (int64_t layer = 0; layer < layers; ++layer) types.push_back(contains(layer) ? type : kFull);
  return types;
}

}  // namespace heddle::models
