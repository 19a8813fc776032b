#include <heddle/examples/finetune/tasks/epochs.h>
#include <heddle/examples/finetune/tasks/token_rows.h>
#include <torch/torch.h>

#include <map>
#include <numeric>
#include <span>

namespace heddle::finetune {
namespace {

/// A stream of text, cut into windows. Neighbours share a token: one's last target is the next one's first input. The
/// last may be short.
class Windows : public TokenRows {
 public:
  Windows(torch::Tensor tokens, int64_t length) : tokens_(std::move(tokens)), length_(length) {}

  [[nodiscard]] int64_t size() const override { return (tokens_.numel() + length_ - 2) / length_; }

  [[nodiscard]] TokenBatch batch(const std::vector<int64_t>& rows) const override {
    const torch::Tensor places = (torch::tensor(rows) * length_).unsqueeze(1) + torch::arange(length_ + 1);
    const torch::Tensor windows = tokens_.index({places.clamp_max(tokens_.numel() - 1)}).to(torch::kLong);
    TokenBatch result{.tokens = windows.slice(1, 0, -1), .targets = windows.slice(1, 1).flatten()};
    if (count_targets(rows) < result.targets.numel()) {
      result.places = (places.slice(1, 1) < tokens_.numel()).flatten().nonzero().squeeze(1);
      result.targets = result.targets.index({result.places});
    }
    return result;
  }

  [[nodiscard]] int64_t count_targets(const std::vector<int64_t>& rows) const override {
    int64_t count = 0;
    for (const int64_t row : rows) count += std::min(length_, tokens_.numel() - 1 - (row * length_));
    return count;
  }

 private:
  torch::Tensor tokens_;
  int64_t length_;
};

/// How many examples were longer than a row.
struct Cuts {
  int64_t divided = 0;
  int64_t shortened = 0;
  int64_t dropped = 0;
};

/// The prepared files of examples.
struct ExampleFiles {
  explicit ExampleFiles(const DataSource& data)
      : tokens(data.map("tokens.bin", torch::kInt)),
        counted(data.map("counted.bin", torch::kByte)),
        ends(data.map("lengths.bin", torch::kInt).cumsum(0)) {
    TORCH_CHECK(ends.numel() > 0 && ends[-1].item<int64_t>() == tokens.numel() && tokens.numel() == counted.numel(),
                "the prepared files in ", data.file("").string(), " do not agree with each other; remove that folder");
  }

  /// Returns the flags of the targets of `inputs` tokens from `start`.
  [[nodiscard]] std::span<const uint8_t> flags(int64_t start, int64_t inputs) const {
    return {counted.const_data_ptr<uint8_t>() + start + 1, static_cast<size_t>(inputs)};
  }

  torch::Tensor tokens;
  torch::Tensor counted;
  torch::Tensor ends;
};

/// Examples, packed into rows by best fit. Their last token is no input, so an example takes one place less than it
/// has.
class Examples : public TokenRows {
 public:
  Examples(ExampleFiles files, const torch::Tensor& numbers, int64_t length, Cuts& cuts)
      : files_(std::move(files)), length_(length) {
    const auto* const ends = files_.ends.const_data_ptr<int64_t>();
    for (const int32_t number : std::span(numbers.const_data_ptr<int32_t>(), numbers.numel())) {
      const int64_t start = number > 0 ? ends[number - 1] : 0;
      add_example(start, ends[number] - start - 1, cuts);
    }
    // A row keeps its pieces in the order in which they came.
    std::ranges::sort(pieces_, {}, [](const Piece& piece) { return std::pair(piece.row, -piece.room); });
  }

  [[nodiscard]] int64_t size() const override { return rows_; }

  [[nodiscard]] TokenBatch batch(const std::vector<int64_t>& rows) const override {
    TokenBatch result;
    std::vector<torch::Tensor> inputs;
    for_each_piece(rows, [&](const Piece& piece) {
      inputs.push_back(torch::arange(piece.start, piece.start + piece.inputs));
      result.lengths.push_back(piece.inputs);
    });
    const torch::Tensor all = torch::cat(inputs);
    result.tokens = files_.tokens.index({all}).to(torch::kLong).unsqueeze(0);
    result.places = files_.counted.index({all + 1}).nonzero().squeeze(1);
    result.targets = files_.tokens.index({all.index({result.places}) + 1}).to(torch::kLong);
    return result;
  }

  [[nodiscard]] int64_t count_targets(const std::vector<int64_t>& rows) const override {
    int64_t count = 0;
    for_each_piece(
        rows, [&](const Piece& piece) { count += std::ranges::count(files_.flags(piece.start, piece.inputs), 1); });
    return count;
  }

 private:
  struct Piece {
    int64_t start;
    int32_t inputs;
    int32_t row;
    int64_t room;  ///< what the row had left for it
  };

  template <typename Visit>
  void for_each_piece(const std::vector<int64_t>& rows, Visit visit) const {
    for (const int64_t row : rows)
      std::ranges::for_each(std::ranges::equal_range(pieces_, row, {}, &Piece::row), visit);
  }

  /// A text, all of which counts, goes on in further pieces. Any other example would lose its prompt there.
  void add_example(int64_t start, int64_t inputs, Cuts& cuts) {
    if (inputs <= length_) return add_piece(start, inputs);
    if (std::ranges::count(files_.flags(start, inputs), 0) == 0) {
      ++cuts.divided;
      for (int64_t done = 0; done < inputs; done += length_) add_piece(start + done, std::min(length_, inputs - done));
    } else if (std::ranges::count(files_.flags(start, length_), 1) > 0) {
      ++cuts.shortened;
      add_piece(start, length_);
    } else {
      ++cuts.dropped;
    }
  }

  void add_piece(int64_t start, int64_t inputs) {
    constexpr size_t kOpenRows = 256;
    auto fitting = rows_by_room_.lower_bound(inputs);
    if (fitting == rows_by_room_.end()) fitting = rows_by_room_.emplace(length_, rows_++);
    const auto [room, row] = *fitting;
    pieces_.push_back({start, static_cast<int32_t>(inputs), row, room});
    rows_by_room_.erase(fitting);
    rows_by_room_.emplace(room - inputs, row);
    if (rows_by_room_.size() > kOpenRows) rows_by_room_.erase(rows_by_room_.begin());
  }

  ExampleFiles files_;
  int64_t length_;
  std::vector<Piece> pieces_;
  int32_t rows_ = 0;
  std::multimap<int64_t, int32_t> rows_by_room_;
};

bool has_examples(const DataSource& data) { return std::filesystem::exists(data.file("counted.bin")); }

std::string describe_cuts(const Cuts& cuts, int64_t length) {
  const int64_t all = cuts.divided + cuts.shortened + cuts.dropped;
  std::vector<std::string> fates;
  if (cuts.divided > 0) fates.push_back(c10::str(cuts.divided, " went on in further examples"));
  if (cuts.shortened > 0) fates.push_back(c10::str(cuts.shortened, " lost their end"));
  if (cuts.dropped > 0) fates.push_back(c10::str(cuts.dropped, " had only their prompt left, and were left out"));
  return c10::str(all, " examples were cut at data.sequence_length = ", length, all > 0 ? ": " : "",
                  c10::Join("; ", fates));
}

// Holds out the end of the stream, unless there is a file for that.
void split_stream(const DataSource& data, int64_t length, TokenData& result) {
  const torch::Tensor tokens = data.map("tokens.bin", torch::kInt);
  const int64_t count = (tokens.numel() - 1) / length;
  const int64_t held_out = data.held_out_of(count);
  TORCH_CHECK(count > held_out, "the text has ", tokens.numel(), " tokens, but data.sequence_length = ", length,
              " needs at least ", ((held_out > 0 ? 2 : 1) * length) + 1, ": one window to train on",
              held_out > 0 ? " and one to hold out" : "");
  const int64_t border = (count - held_out) * length;
  result.training = std::make_unique<Windows>(tokens.slice(0, 0, border + 1), length);
  result.held_out = std::make_unique<Windows>(tokens.slice(0, border, (count * length) + 1), length);
  result.summary =
      c10::str(border, " tokens to train on, ", held_out > 0 ? c10::str(held_out * length, " held out") : "");
}

// The same examples are held out under every seed, so that runs can be compared.
void split_examples(const DataSource& data, int64_t length, Cuts& cuts, TokenData& result) {
  const ExampleFiles files(data);
  const int64_t count = files.ends.numel();
  const int64_t held_out = data.held_out_of(count);
  TORCH_CHECK(count > held_out, "the data has one example, but needs one to train on and one to hold out");
  const torch::Tensor order = shuffled(count);
  result.training = std::make_unique<Examples>(files, order.slice(0, held_out), length, cuts);
  result.held_out = std::make_unique<Examples>(files, order.slice(0, 0, held_out), length, cuts);
  result.summary = c10::str(count - held_out, " examples in ", result.training->size(), " rows to train on, ",
                            held_out > 0 ? c10::str(held_out, " held out") : "");
}

}  // namespace

TokenData load_token_rows(const DataSource& data, int64_t length) {
  TokenData result{.is_packed = has_examples(data)};
  Cuts cuts;
  result.is_packed ? split_examples(data, length, cuts, result) : split_stream(data, length, result);
  if (const std::optional<DataSource> scored = data.evaluation(); scored && has_examples(*scored)) {
    const ExampleFiles files(*scored);
    result.held_out = std::make_unique<Examples>(files, torch::arange(files.ends.numel(), torch::kInt), length, cuts);
    result.summary += c10::str(files.ends.numel(), " examples to score on");
    result.is_packed = true;
  } else if (scored) {
    const torch::Tensor tokens = scored->map("tokens.bin", torch::kInt);
    result.held_out = std::make_unique<Windows>(tokens, length);
    result.summary += c10::str(tokens.numel(), " tokens to score on");
  }
  if (result.is_packed) result.summary += c10::str("\n", describe_cuts(cuts, length));
  TORCH_CHECK(result.training->size() > 0 && result.held_out->size() > 0, "data.sequence_length = ", length,
              " leaves no token that counts to ", result.training->size() > 0 ? "score" : "train", " on");
  return result;
}

}  // namespace heddle::finetune
