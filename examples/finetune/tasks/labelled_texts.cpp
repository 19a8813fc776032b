#include <heddle/examples/finetune/tasks/keys.h>
#include <heddle/examples/finetune/tasks/labelled_texts.h>
#include <torch/torch.h>

#include <numeric>
#include <span>

namespace heddle::finetune {

LabelledTexts::LabelledTexts(const DataSource& data)
    : data_(data), tokens_(data.map("tokens.bin", torch::kInt)), lengths_(data.map("lengths.bin", torch::kInt)) {
  if (std::filesystem::exists(data.file("classes.json"))) {
    labels_ = read_json(data.file("classes.json")).get<std::vector<std::string>>();
    label_of_row_ = data.map("labels.bin", torch::kInt);
  }
  int64_t start = 0;
  for (int64_t row = 0; row < size(); row += kRowsPerStart) {
    starts_.push_back(start);
    start += tokens_between(row, std::min(row + kRowsPerStart, size()));
  }
  data.require_agreement(start == tokens_.size(0) && (labels_.empty() || size() == label_of_row_.size(0)));
}

int64_t LabelledTexts::longest() const {
  return size() > 0 ? std::ranges::max(std::span(lengths_.const_data_ptr<int32_t>(), size())) : 0;
}

int64_t LabelledTexts::tokens_between(int64_t first_row, int64_t end_row) const {
  const auto* const lengths = lengths_.const_data_ptr<int32_t>();
  return std::accumulate(lengths + first_row, lengths + end_row, int64_t{0});
}

LabelledTexts::Batch LabelledTexts::batch(const at::Tensor& rows) const {
  const torch::Tensor numbers = rows.to(torch::kLong).contiguous();
  std::vector<int64_t> starts;
  for (const int64_t row : c10::IntArrayRef(numbers.const_data_ptr<int64_t>(), numbers.size(0))) {
    starts.push_back(starts_.at(row / kRowsPerStart) + tokens_between(row - (row % kRowsPerStart), row));
  }
  const torch::Tensor lengths = lengths_.index({numbers}).unsqueeze(1);
  const torch::Tensor positions = torch::arange(lengths.max().item<int64_t>());
  const torch::Tensor is_real = positions < lengths;
  // The mask hides the padding, so any token serves as that.
  const torch::Tensor tokens = tokens_.index({torch::tensor(starts).unsqueeze(1) + (positions * is_real)});
  return {tokens.to(torch::kLong), is_real,
          labels_.empty() ? torch::Tensor() : label_of_row_.index({numbers}).to(torch::kLong)};
}

std::vector<std::string> LabelledTexts::openings(const at::Tensor& rows) const {
  constexpr int64_t kRecordBytes = 128;
  // Release 0.1 kept them as a JSON array.
  const bool has_records = std::filesystem::exists(data_.file("openings.bin"));
  const nlohmann::json array = has_records ? nlohmann::json() : read_json(data_.file("openings.json"));
  const torch::Tensor records = has_records ? data_.map("openings.bin", torch::kByte) : torch::Tensor();
  const auto opening_of = [&](int64_t row) {
    if (!has_records) return array.at(row).get<std::string>();
    const torch::Tensor record = records.narrow(0, row * kRecordBytes, kRecordBytes);
    const std::string padded(static_cast<const char*>(record.const_data_ptr()), kRecordBytes);
    return padded.substr(0, padded.find_last_not_of('\0') + 1);
  };
  std::vector<std::string> texts;
  for (const torch::Tensor& row : rows.unbind()) texts.push_back(opening_of(row.item<int64_t>()));
  return texts;
}

}  // namespace heddle::finetune
