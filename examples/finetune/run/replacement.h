#pragma once

// Replaces a saved model's folder by one rename, so that a kill at any moment leaves the old one or the new one whole.

#include <filesystem>
#include <functional>
#include <vector>

namespace heddle::finetune {

using FillFolder = std::function<void(const std::filesystem::path&)>;

/// Has `fill` write into an empty folder, and then puts that in the place of `folder`, or of the folder that it links
/// to. The old entries with these `names` go. All others are the user's, and stay.
void replace_folder(const std::filesystem::path& folder, const std::vector<const char*>& names, const FillFolder& fill);

/// Removes the entries with these `names` in the same way, and then the folder itself if it is empty.
void clear_folder(const std::filesystem::path& folder, const std::vector<const char*>& names);

}  // namespace heddle::finetune
