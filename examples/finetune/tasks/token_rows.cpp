#include <heddle/examples/finetune/tasks/token_rows.h>
#include <heddle/examples/finetune/tasks/windows.h>
#include <heddle/models/model.h>
#include <torch/torch.h>

#include <map>
#include <numeric>
#include <span>

namespace heddle::finetune {
namespace {

Leading leading_of(const DataSource& data) { return {data.tokens_listed_in("leading.json")}; }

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
    data.require_agreement(ends.numel() > 0 && ends[-1].item<int64_t>() == tokens.numel() &&
                           tokens.numel() == counted.numel());
  }

  /// Returns the flags of the targets of `inputs` tokens from `start`.
  [[nodiscard]] std::span<const uint8_t> flags(int64_t start, int64_t inputs) const {
    return {counted.const_data_ptr<uint8_t>() + start + 1, static_cast<size_t>(inputs)};
  }

  /// Whether all of an example counts but its leading tokens, so that it can go on in further pieces. Any other example
  /// would lose its prompt there.
  [[nodiscard]] bool is_text(int64_t start, int64_t inputs, const Leading& leading) const {
    return std::ranges::count(flags(start, inputs).subspan(leading.context() - 1), 0) == 0;
  }

  torch::Tensor tokens;
  torch::Tensor counted;
  torch::Tensor ends;
};

/// Examples, packed into rows by best fit. Their last token is no input, so an example takes one place less than it
/// has.
class Examples : public TokenRows {
 public:
  Examples(ExampleFiles files, const torch::Tensor& numbers, Leading leading, int64_t length, Cuts& cuts)
      : files_(std::move(files)), leading_(std::move(leading)), length_(length) {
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
    const auto* const tokens = files_.tokens.const_data_ptr<int32_t>();
    std::vector<int64_t> inputs;
    std::vector<int64_t> places;
    std::vector<int64_t> targets;
    for_each_piece(rows, [&](const Piece& piece) {
      const int64_t before = std::ssize(inputs);
      inputs.insert(inputs.end(), tokens + piece.start, tokens + piece.start + piece.inputs);
      if (piece.is_later) std::ranges::copy(leading_.tokens, inputs.begin() + before);
      const std::span<const uint8_t> flags = files_.flags(piece.start, piece.inputs);
      for (int64_t place = uncounted_of(piece); place < piece.inputs; ++place) {
        if (flags[place] == 0) continue;
        places.push_back(before + place);
        targets.push_back(tokens[piece.start + place + 1]);
      }
      result.lengths.push_back(piece.inputs);
    });
    result.tokens = torch::tensor(inputs).unsqueeze(0);
    result.places = torch::tensor(places, torch::kLong);
    result.targets = torch::tensor(targets, torch::kLong);
    return result;
  }

  [[nodiscard]] int64_t count_targets(const std::vector<int64_t>& rows) const override {
    int64_t count = 0;
    for_each_piece(rows, [&](const Piece& piece) {
      count += std::ranges::count(files_.flags(piece.start, piece.inputs).subspan(uncounted_of(piece)), 1);
    });
    return count;
  }

 private:
  struct Piece {
    int64_t start;
    int32_t inputs;
    int32_t row;
    int32_t room;   ///< what the row had left for it
    bool is_later;  ///< whether it continues a text, so that the leading tokens replace its first inputs
  };

  /// Returns how many of a piece's first inputs are followed by a leading token, in place of a target.
  [[nodiscard]] int64_t uncounted_of(const Piece& piece) const { return piece.is_later ? leading_.context() - 1 : 0; }

  template <typename Visit>
  void for_each_piece(const std::vector<int64_t>& rows, Visit visit) const {
    for (const int64_t row : rows)
      std::ranges::for_each(std::ranges::equal_range(pieces_, row, {}, &Piece::row), visit);
  }

  void add_example(int64_t start, int64_t inputs, Cuts& cuts) {
    if (inputs <= length_) return add_piece(start, inputs);
    if (files_.is_text(start, inputs, leading_)) {
      ++cuts.divided;
      const int64_t overlap = leading_.context() - 1;
      for (int64_t done = 0; done + overlap < inputs; done += length_ - overlap)
        add_piece(start + done, std::min(length_, inputs - done), /*is_later=*/done > 0);
    } else if (std::ranges::count(files_.flags(start, length_), 1) > 0) {
      ++cuts.shortened;
      add_piece(start, length_);
    } else {
      ++cuts.dropped;
    }
  }

  void add_piece(int64_t start, int64_t inputs, bool is_later = false) {
    constexpr size_t kOpenRows = 256;
    auto fitting = rows_by_room_.lower_bound(inputs);
    if (fitting == rows_by_room_.end()) fitting = rows_by_room_.emplace(length_, rows_++);
    const auto [room, row] = *fitting;
    pieces_.push_back({start, static_cast<int32_t>(inputs), row, static_cast<int32_t>(room), is_later});
    rows_by_room_.erase(fitting);
    rows_by_room_.emplace(room - inputs, row);
    if (rows_by_room_.size() > kOpenRows) rows_by_room_.erase(rows_by_room_.begin());
  }

  ExampleFiles files_;
  Leading leading_;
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

/// Without a leading token, nothing predicts a stream's first token.
Stretch targets_in(const torch::Tensor& stream, const Leading& leading) {
  return {std::min<int64_t>(leading.tokens.empty() ? 1 : 0, stream.numel()), stream.numel()};
}

void split_stream(const DataSource& data, Split& split, const Leading& leading, int64_t length, TokenData& result) {
  const torch::Tensor tokens = data.map("tokens.bin", torch::kInt);
  const Stretch all = targets_in(tokens, leading);
  const Stretch held_out = split.of_stream(all, length);
  std::vector<Stretch> training{{all.first, held_out.first}, {held_out.end, all.end}};
  int64_t count = 0;
  for (Stretch& stretch : training) {
    if (split.is_released()) stretch.end -= stretch.size() % length;  // 0.1 and 0.2 left out short windows.
    count += stretch.size();
  }
  result.training = cut_into_windows(tokens, training, leading, length);
  result.held_out = cut_into_windows(tokens, {held_out}, leading, length);
  result.summary =
      c10::str(count, " tokens to train on, ", held_out.size() > 0 ? c10::str(held_out.size(), " held out") : "");
}

void split_examples(const DataSource& data, Split& split, const Leading& leading, int64_t length, Cuts& cuts,
                    TokenData& result) {
  const ExampleFiles files(data);
  const auto [training, held_out] = split.of_rows();
  result.training = std::make_unique<Examples>(files, training, leading, length, cuts);
  result.held_out = std::make_unique<Examples>(files, held_out, leading, length, cuts);
  result.summary = c10::str(training.numel(), " examples in ", result.training->size(), " rows to train on, ",
                            held_out.numel() > 0 ? c10::str(held_out.numel(), " held out") : "");
}

}  // namespace

void pad_examples(TokenBatch& batch, int64_t tokens) {
  const auto pad = [](torch::Tensor& tensor, int64_t size, int64_t value) {
    tensor = torch::constant_pad_nd(tensor, {0, size - tensor.size(-1)}, value);
  };
  // The output layer then wastes a sixteenth of its work on all tokens, on average.
  constexpr int64_t kTargetSizes = 8;
  const int64_t step = (tokens + kTargetSizes - 1) / kTargetSizes;
  const int64_t targets = std::min((batch.targets.numel() + step - 1) / step * step, tokens);
  pad(batch.tokens, tokens, 0);
  pad(batch.places, targets, 0);
  pad(batch.targets, targets, models::LanguageModel::kIgnored);
  batch.lengths.resize(std::bit_ceil(std::max<size_t>(batch.lengths.size(), 64)));
}

int64_t fitting_length(const DataSource& data) {
  constexpr int64_t kLongestPiece = 2048;  // A longer text goes on in further pieces, and loses nothing.
  constexpr int64_t kMultiple = 64;
  const std::optional<DataSource> scored = data.evaluation();
  int64_t longest = scored ? fitting_length(*scored) : kDefaultLength;
  if (!has_examples(data)) return longest;
  const ExampleFiles files(data);
  const Leading leading = leading_of(data);
  int64_t start = 0;
  for (const int64_t end : std::span(files.ends.const_data_ptr<int64_t>(), files.ends.numel())) {
    if (const int64_t inputs = end - start - 1; inputs > longest) {
      const bool goes_on = inputs > kLongestPiece && files.is_text(start, inputs, leading);
      longest = std::max(longest, goes_on ? kLongestPiece : inputs);
    }
    start = end;
  }
  return (longest + kMultiple - 1) / kMultiple * kMultiple;
}

TokenData load_token_rows(const DataSource& data, Split& split, int64_t length) {
  const Leading leading = split.is_released() ? Leading() : leading_of(data);
  TORCH_CHECK(length >= leading.context(), "data.sequence_length must be at least ", leading.context(),
              ", the number of tokens that open a text");
  TokenData result{.is_packed = has_examples(data)};
  Cuts cuts;
  result.is_packed ? split_examples(data, split, leading, length, cuts, result)
                   : split_stream(data, split, leading, length, result);
  if (const std::optional<DataSource> scored = data.evaluation(); scored && has_examples(*scored)) {
    const ExampleFiles files(*scored);
    const torch::Tensor all = torch::arange(files.ends.numel(), torch::kInt);
    result.held_out = std::make_unique<Examples>(files, all, leading, length, cuts);
    result.summary += c10::str(files.ends.numel(), " examples to score on");
    result.is_packed = true;
  } else if (scored) {
    const torch::Tensor tokens = scored->map("tokens.bin", torch::kInt);
    result.held_out = cut_into_windows(tokens, {targets_in(tokens, leading)}, leading, length);
    result.summary += c10::str(tokens.numel(), " tokens to score on");
  }
  if (result.is_packed) result.summary += c10::str("\n", describe_cuts(cuts, length));
  TORCH_CHECK(result.training->size() > 0 && result.held_out->size() > 0, "data.sequence_length = ", length,
              " leaves no token that counts to ", result.training->size() > 0 ? "score" : "train", " on");
  return result;
}

}  // namespace heddle::finetune
