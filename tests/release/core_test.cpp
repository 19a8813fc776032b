#include <heddle/tests/release/released.h>

namespace released {
namespace {

namespace yaml = heddle::yaml;
using yaml::Node;

static_assert(yaml::kMaxBytes >= size_t{1} << 20U && yaml::kMaxDepth >= 32);
static_assert(std::derived_from<yaml::Error, std::runtime_error>);

TEST(Files, AreWrittenAndRead) {
  const TemporaryFolder folder;
  heddle::write_file(folder / "a.yaml", "steps: 3");
  EXPECT_EQ(yaml::load(folder / "a.yaml").find("steps")->as_integer(), 3);
  heddle::AtomicFile file(folder / "a.yaml");
  file.write("warp", 4);
  file.commit();
  EXPECT_EQ(heddle::read_file(folder / "a.yaml", 100), "warp");
  EXPECT_THROW(heddle::read_file(folder / "absent", 100), std::runtime_error);
}

TEST(Yaml, NodesAreBuiltAndRead) {
  Node list(Node::Kind::kList);
  for (const Node& item :
       {Node::of(true), Node::of(int64_t{2}), Node::of(0.5), Node::of("a"), Node::of(std::string("b"))}) {
    list.append(item);
  }
  Node built;
  EXPECT_EQ(built.kind(), Node::Kind::kNull);
  built.set("items", list);
  built.apply_override("train.steps=4");

  const Node map = yaml::parse(built.dump());
  const std::vector<Node>& items = map.find("items")->children();
  EXPECT_TRUE(items.at(0).as_bool() && items.at(1).as_integer() == 2 && items.at(2).as_number() == 0.5);
  EXPECT_EQ(items.at(3).as_string() + items.at(4).as_string(), "ab");
  EXPECT_EQ(map.children().at(1).key(), "train");
  EXPECT_EQ(map.find("train")->find("steps")->kind(), Node::Kind::kScalar);
  EXPECT_TRUE(map.emptied().kind() == Node::Kind::kMap && map.emptied().children().empty());
  EXPECT_THROW(map.fail("it is wrong"), yaml::Error);
  EXPECT_THROW(yaml::parse("{a: 1, a: 2}", "run.yaml"), yaml::Error);
  EXPECT_STREQ(yaml::Error("it is wrong").what(), "it is wrong");
}

TEST(Yaml, FieldsBindEachType) {
  bool flag = false;
  int64_t steps = 0;
  double rate = 0;
  std::string precision;
  std::optional<std::string> path;
  std::vector<int64_t> sizes;
  Node rest;
  const yaml::Description describe = [&](yaml::Fields& fields) {
    EXPECT_EQ(fields.has("steps"), fields.is_reading());
    fields.required("steps", steps);
    fields.check(steps > 0, "steps", "must be positive");
    fields.optional("flag", flag);
    fields.optional("rate", rate);
    fields.optional("sizes", sizes);
    fields.optional("rest", rest);
    fields.choice("precision", precision, {"float32", "bfloat16"});
    fields.section("data", [&](yaml::Fields& data) { data.optional("path", path); });
  };
  const Node map =
      yaml::parse("{steps: 3, flag: true, rate: 0.5, sizes: [1, 2], rest: 7, precision: float32, data: {path: a}}");
  yaml::read(map, describe);
  EXPECT_TRUE(flag && steps == 3 && rate == 0.5 && sizes.size() == 2 && rest.as_integer() == 7 && path == "a");
  EXPECT_EQ(yaml::write(describe).find("precision")->as_string(), "float32");
  EXPECT_EQ(yaml::read_choice(map, "precision", {"float32", "bfloat16"}), "float32");
  EXPECT_THROW(yaml::read(yaml::parse("{steps: 0}"), describe), yaml::Error);
}

}  // namespace
}  // namespace released
