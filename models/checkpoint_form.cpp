#include <c10/util/hash.h>
#include <heddle/models/checkpoint_form.h>
#include <heddle/training/checkpoint.h>

#include <algorithm>
#include <array>

namespace heddle::models {
namespace {

using Renaming = std::pair<std::string_view, std::string_view>;

// Gemma 3's checkpoints have the second form, and those of later models the first.
constexpr std::array kTextModelPlaces{Renaming{"model.", "model.language_model."}, Renaming{"", "language_model."}};

// `mtp` predicts several tokens at once, for speculative decoding.
constexpr std::array kOtherParts{"visual.",       "vision_tower.", "audio_tower.", "multi_modal_projector.",
                                 "embed_vision.", "embed_audio.",  "mtp."};

bool is_of_another_part(const std::string& name) {
  return std::ranges::any_of(kOtherParts, [&](const std::string& part) {
    return name.starts_with(part) || name.starts_with("model." + part);
  });
}

Renaming renaming_in(const LazyTensors& checkpoint) {
  for (const Renaming& place : kTextModelPlaces) {
    const auto lies_there = [&](const auto& entry) { return entry.first.starts_with(place.second); };
    if (std::ranges::any_of(checkpoint, lies_there)) return place;
  }
  return {};
}

std::string with_start(const std::string& name, std::string_view start, std::string_view replacement) {
  return name.starts_with(start) ? c10::str(replacement, name.substr(start.size())) : name;
}

LazyTensor checked_at_each_read(const std::string& name, const LazyTensor& tensor, uint64_t checksum) {
  const auto read = [=] {
    at::Tensor values = tensor.read();
    TORCH_CHECK(checksum_of(values) == checksum, "the pretrained model's ", name,
                " has changed in its file since it was loaded, so the model is not saved; put that file back");
    return values;
  };
  return {tensor.like.sizes(), tensor.like.scalar_type(), read};
}

}  // namespace

CheckpointForm::CheckpointForm(const LazyTensors& checkpoint) : renaming_(renaming_in(checkpoint)) {
  std::string checksums;
  for (const auto& [name, tensor] : checkpoint) {
    if (!is_of_another_part(name)) continue;
    const uint64_t checksum = checksum_of(tensor.read());
    other_parts_[name] = checked_at_each_read(name, tensor, checksum);
    checksums += c10::str(name, "=", checksum, ";");
  }
  if (!checksums.empty()) checksum_ = c10::sha1(checksums).str();

  std::map<at::ScalarType, int64_t> counts{{at::kFloat, 0}, {at::kBFloat16, 0}, {at::kHalf, 0}};
  for (const auto& [name, tensor] : text_model_of(checkpoint)) {
    const at::ScalarType type = tensor.like.scalar_type();
    if (!counts.contains(type)) continue;
    types_[name] = type;
    counts[type] += tensor.like.numel();
    if (counts[type] > counts[type_]) type_ = type;
  }
}

LazyTensors CheckpointForm::text_model_of(const LazyTensors& checkpoint) {
  const auto [own, theirs] = renaming_in(checkpoint);
  LazyTensors text_model;
  for (const auto& [name, tensor] : checkpoint) {
    if (is_of_another_part(name)) continue;
    const bool is_new = text_model.emplace(with_start(name, theirs, own), tensor).second;
    TORCH_CHECK(is_new, "the checkpoint has two tensors for the text model's ", with_start(name, theirs, own));
  }
  return text_model;
}

LazyTensors CheckpointForm::whole_with(const LazyTensors& text_model) const {
  LazyTensors whole = other_parts_;
  for (const auto& [name, tensor] : text_model) whole[with_start(name, renaming_.first, renaming_.second)] = tensor;
  return whole;
}

at::ScalarType CheckpointForm::type_of(const std::string& name) const {
  return types_.contains(name) ? types_.at(name) : type_;
}

}  // namespace heddle::models
