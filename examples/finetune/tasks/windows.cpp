#include <heddle/examples/finetune/tasks/windows.h>
#include <torch/torch.h>

namespace heddle::finetune {
namespace {

class Windows : public TokenRows {
 public:
  Windows(torch::Tensor tokens, std::vector<Stretch> stretches, Leading leading, int64_t length)
      : tokens_(std::move(tokens)),
        stretches_(std::move(stretches)),
        leading_(std::move(leading)),
        length_(length),
        stride_(length + 1 - leading_.context()) {}

  [[nodiscard]] int64_t size() const override {
    int64_t count = 0;
    for (const Stretch& stretch : stretches_) count += windows_in(stretch);
    return count;
  }

  [[nodiscard]] TokenBatch batch(const std::vector<int64_t>& rows) const override {
    std::vector<int64_t> firsts;
    std::vector<int64_t> ends;
    for (const int64_t row : rows) {
      const Stretch targets = targets_of(row);
      firsts.push_back(targets.first);
      ends.push_back(targets.end);
    }
    const torch::Tensor offsets = torch::arange(length_ + 1) - leading_.context();
    const torch::Tensor places = torch::tensor(firsts).unsqueeze(1) + offsets;
    const torch::Tensor windows = tokens_.index({places.clamp(0, tokens_.numel() - 1)}).to(torch::kLong);
    windows.slice(1, 0, std::ssize(leading_.tokens)).copy_(torch::tensor(leading_.tokens, torch::kLong));
    TokenBatch result{.tokens = windows.slice(1, 0, -1), .targets = windows.slice(1, 1).flatten()};
    if (count_targets(rows) < result.targets.numel()) {
      const torch::Tensor counts = (offsets >= 0).logical_and(places < torch::tensor(ends).unsqueeze(1));
      result.places = counts.slice(1, 1).flatten().nonzero().squeeze(1);
      result.targets = result.targets.index({result.places});
    }
    return result;
  }

  [[nodiscard]] int64_t count_targets(const std::vector<int64_t>& rows) const override {
    int64_t count = 0;
    for (const int64_t row : rows) count += targets_of(row).size();
    return count;
  }

 private:
  [[nodiscard]] int64_t windows_in(Stretch stretch) const { return (stretch.size() + stride_ - 1) / stride_; }

  [[nodiscard]] Stretch targets_of(int64_t row) const {
    auto stretch = stretches_.begin();
    for (; row >= windows_in(*stretch); ++stretch) row -= windows_in(*stretch);
    const int64_t first = stretch->first + (row * stride_);
    return {first, std::min(first + stride_, stretch->end)};
  }

  torch::Tensor tokens_;
  std::vector<Stretch> stretches_;
  Leading leading_;
  int64_t length_;
  int64_t stride_;  ///< the targets of a full window
};

}  // namespace

std::unique_ptr<TokenRows> cut_into_windows(const at::Tensor& tokens, const std::vector<Stretch>& stretches,
                                            const Leading& leading, int64_t length) {
  return std::make_unique<Windows>(tokens, stretches, leading, length);
}

}  // namespace heddle::finetune
