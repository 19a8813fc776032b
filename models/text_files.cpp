#include <heddle/core/files.h>
#include <heddle/models/text_files.h>

namespace heddle::models {

std::vector<const char*> text_file_names() {
  std::vector<const char*> names(kTokenizerSettingsFiles.begin(), kTokenizerSettingsFiles.end());
  names.insert(names.end(), {"tokenizer.json", kAddedTokensFile, kTemplatesFolder, kGenerationConfigFile,
                             "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"});
  return names;
}

TextFiles read_text_files(const std::filesystem::path& folder) {
  namespace fs = std::filesystem;
  constexpr uint64_t kMaxBytes = uint64_t{1} << 32U;
  std::vector<fs::path> names;
  for (const std::string_view name : text_file_names()) {
    if (name != kTemplatesFolder) names.emplace_back(name);
  }
  if (fs::is_directory(folder / kTemplatesFolder)) {
    for (const fs::path& file : fs::directory_iterator(folder / kTemplatesFolder)) {
      if (file.extension() == ".jinja") names.push_back(kTemplatesFolder / file.filename());
    }
  }
  TextFiles files;
  for (const fs::path& name : names) {
    if (fs::exists(folder / name)) files[name] = read_file(folder / name, kMaxBytes);
  }
  return files;
}

}  // namespace heddle::models
