// The modules' YAML keys, defaults and torch::save files, as each release recorded them. Run it from the checkout's
// root.

#include <heddle/tests/release/module_case.h>

namespace released {
namespace {

namespace fs = std::filesystem;
using heddle::yaml::Node;

void for_each_case(const std::function<void(const fs::path& folder, const Node& example)>& check) {
  int count = 0;
  for (const fs::path& release : fs::directory_iterator("tests/release")) {
    if (!fs::exists(release / "interface.json")) continue;
    const Node examples = heddle::yaml::load(release / "modules/cases.yaml");
    for (const Node& example : examples.children()) {
      SCOPED_TRACE(release.filename().string() + ": " + example.key());
      check(release / "modules", example);
      ++count;
    }
  }
  EXPECT_GT(count, 0);
}

/// A map may have gained keys.
void expect_kept(const Node& recorded, const Node* now) {
  SCOPED_TRACE(recorded.key());
  ASSERT_NE(now, nullptr) << "the key is gone";
  if (recorded.kind() == Node::Kind::kMap) {
    for (const Node& child : recorded.children()) expect_kept(child, now->find(child.key()));
  } else if (recorded.children().empty()) {
    EXPECT_EQ(now->dump(), recorded.dump());
  } else {
    ASSERT_EQ(now->children().size(), recorded.children().size());
    for (size_t i = 0; i < now->children().size(); ++i) expect_kept(recorded.children()[i], &now->children()[i]);
  }
}

TEST(SavedModules, KeepTheirKeysAndDefaults) {
  for_each_case([](const fs::path& /*folder*/, const Node& example) {
    for (const char* written_by : {"config", "resolved"}) {
      const Node now = resolved(*example.find(written_by));
      expect_kept(*example.find("resolved"), &now);
    }
  });
}

TEST(SavedModules, LoadAndGiveTheirOutputs) {
  for_each_case([](const fs::path& folder, const Node& example) {
    if (example.find("input") == nullptr) return;
    torch::nn::AnyModule module = heddle::make_module(*example.find("resolved"));
    std::shared_ptr<torch::nn::Module> weights = module.ptr();
    if (example.find("saved") != nullptr) torch::load(weights, folder / (example.key() + ".pt"));
    const Tensor expected = heddle::load_safetensors(folder / "outputs.safetensors").at(example.key());
    EXPECT_TRUE(is_close(sample_output(module, example), expected));
  });
}

}  // namespace
}  // namespace released
