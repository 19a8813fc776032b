#include <heddle/core/files.h>
#include <heddle/models/text_files.h>

#include <vector>

namespace heddle::models {

TextFiles read_text_files(const std::filesystem::path& folder) {
  namespace fs = std::filesystem;
  constexpr uint64_t kMaxBytes = uint64_t{1} << 32U;
  std::vector<fs::path> names{"tokenizer.json",           "generation_config.json", kAddedTokensFile,
                              "preprocessor_config.json", "processor_config.json",  "video_preprocessor_config.json"};
  names.insert(names.end(), kTokenizerSettingsFiles.begin(), kTokenizerSettingsFiles.end());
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
