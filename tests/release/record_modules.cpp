// usage: record_modules CASES.yaml FOLDER
//
// Writes what saved_modules_test.cpp reads. record.py runs it.

#include <heddle/tests/release/module_case.h>

#include <iostream>

namespace {

void record(const std::filesystem::path& cases, const std::filesystem::path& folder) {
  const torch::NoGradGuard no_grad;
  const heddle::yaml::Node examples = heddle::yaml::load(cases);
  heddle::yaml::Node recorded;
  heddle::TensorMap outputs;
  std::filesystem::create_directories(folder);
  for (heddle::yaml::Node example : examples.children()) {
    torch::nn::AnyModule module = heddle::make_module(*example.find("config"));
    if (example.find("saved") != nullptr) {
      // A module that is built anew then gives another output, until it has loaded the file.
      torch::manual_seed(1);
      for (const at::Tensor& parameter : module.ptr()->parameters()) parameter.uniform_(-1, 1);
      for (const at::Tensor& buffer : module.ptr()->buffers()) {
        buffer.is_floating_point() ? buffer.uniform_(0, 1) : buffer.logical_not_();
      }
      torch::save(module.ptr(), folder / (example.key() + ".pt"));
    }
    if (example.find("input") != nullptr) outputs[example.key()] = released::sample_output(module, example);
    example.set("resolved", released::resolved(*example.find("config")));
    recorded.set(example.key(), example);
  }
  heddle::write_file(folder / "cases.yaml", recorded.dump());
  heddle::save_safetensors(outputs, folder / "outputs.safetensors");
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) return 2;
  try {
    record(arguments[1], arguments[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
