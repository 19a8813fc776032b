// The prompts run through the model at once, and fill a KV cache. From there, one step feeds each text's latest token
// to the model and chooses the next. A step reads and writes only tensors on the device, so a CUDA graph replays it.
// The host looks at the texts after every few steps. A text that has ended is still computed, and its tokens dropped.

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <heddle/heddle.h>
#include <heddle/models/generation.h>
#include <heddle/models/sampler.h>
#include <torch/torch.h>

namespace heddle::models {
namespace {

// The GPU idles while the host reads, and up to this many steps are wasted at the end.
constexpr int64_t kStepsBetweenReads = 8;

void check_request(const std::vector<Tokens>& prompts, const GenerationOptions& options, int64_t positions,
                   int64_t vocab_size) {
  TORCH_CHECK_VALUE(options.max_tokens >= 0 && options.temperature >= 0 && options.top_k >= 0 && options.top_p > 0 &&
                        options.top_p <= 1,
                    "generate: max_tokens, temperature and top_k must not be negative, and top_p must be in (0, 1]");
  TORCH_CHECK_VALUE(options.repetition_penalty > 0 && options.min_p >= 0 && options.min_p <= 1,
                    "generate: repetition_penalty must be positive, and min_p must be in [0, 1]");
  for (const Tokens& prompt : prompts) {
    TORCH_CHECK_VALUE(!prompt.empty() && std::ssize(prompt) <= positions, "generate: a prompt has ", prompt.size(),
                      " tokens, but the model takes from 1 to ", positions);
    const auto [lowest, highest] = std::ranges::minmax(prompt);
    TORCH_CHECK_VALUE(lowest >= 0 && highest < vocab_size, "generate: a prompt has the token ",
                      lowest < 0 ? lowest : highest, ", but the model has ", vocab_size);
  }
}

bool ends_text(const Tokens& result, const GenerationOptions& options) {
  return !result.empty() && std::ranges::count(options.end_tokens, result.back()) > 0;
}

/// `head` is the output layer's weight, in the type that the model computes in.
std::vector<Tokens> generate_batch(LanguageModel& model, const torch::Tensor& head, const std::vector<Tokens>& prompts,
                                   const GenerationOptions& options) {
  std::vector<int64_t> lengths;
  std::vector<torch::Tensor> rows;
  for (const Tokens& prompt : prompts) {
    lengths.push_back(std::ssize(prompt));
    rows.push_back(torch::tensor(prompt));
  }
  const auto room_after = [&](int64_t length) { return std::min(options.max_tokens, model.positions - length + 1); };
  const auto [shortest, longest] = std::ranges::minmax(lengths);
  const int64_t most_tokens = room_after(shortest);
  const int64_t capacity = longest + room_after(longest) - 1;
  const torch::Device device = head.device();
  KvCache cache(std::ssize(prompts), capacity, device);
  Sampler sampler(prompts, options, most_tokens, head.size(0), device);

  const torch::Tensor positions = (torch::tensor(lengths).unsqueeze(1) - 1).to(device);  // those of the latest inputs
  const torch::Tensor padded = torch::nn::utils::rnn::pad_sequence(rows, /*batch_first=*/true).to(device);
  const torch::Tensor last =
      model.hidden_states(padded, cache.extend(longest, lengths)).take_along_dim(positions.unsqueeze(2), 1);
  sampler.add_tokens(model.logits(last.squeeze(1), head));
  CapturedCall step(device, [&] {
    positions.add_(1).clamp_max_(capacity - 1);
    sampler.add_tokens(
        model.logits(model.hidden_states(sampler.latest(1), cache.extend_at(positions)).squeeze(1), head));
  });

  std::vector<Tokens> results(prompts.size());
  const auto is_done = [&](size_t row) {
    return ends_text(results[row], options) || std::ssize(results[row]) == room_after(lengths[row]);
  };
  for (int64_t chosen = 1, unread = 1;; chosen += unread) {
    const torch::Tensor tokens = sampler.latest(unread).cpu();
    bool goes_on = false;
    for (size_t row = 0; row < results.size(); ++row) {
      for (int64_t column = 0; column < unread && !is_done(row); ++column) {
        results[row].push_back(tokens.accessor<int64_t, 2>()[static_cast<int64_t>(row)][column]);
        if (options.on_token) options.on_token(row, results[row].back());
      }
      goes_on = goes_on || !is_done(row);
    }
    if (!goes_on) return results;
    unread = std::min(device.is_cuda() ? kStepsBetweenReads : 1, most_tokens - chosen);
    for (int64_t i = 0; i < unread; ++i) step();
  }
}

// Returns the length past which LongRoPE gives every position other frequencies, if the model has that scaling.
std::optional<int64_t> longrope_border_of(const LanguageModel& model) {
  for (const auto& module : model.modules(/*include_self=*/false)) {
    const auto* const rotary = module->as<RotaryEmbedding>();
    if (rotary != nullptr && rotary->options.scaling() == RotaryScaling::kLongRope) {
      return rotary->options.original_positions();
    }
  }
  return std::nullopt;
}

// Where a text crosses LongRoPE's border, its cached keys no longer hold, so all of it runs through the model again.
Tokens generate_across(int64_t border, LanguageModel& model, const torch::Tensor& head, Tokens text,
                       GenerationOptions options) {
  const int64_t wanted = std::min(options.max_tokens, model.positions - std::ssize(text) + 1);
  options.max_tokens = std::ssize(text) > border ? wanted : std::min(wanted, border - std::ssize(text) + 1);
  Tokens result = generate_batch(model, head, {text}, options)[0];
  if (std::ssize(result) == wanted || ends_text(result, options)) return result;
  text.insert(text.end(), result.begin(), result.end());
  options.max_tokens = wanted - std::ssize(result);
  options.min_new_tokens -= std::ssize(result);
  options.banned_first.clear();
  std::ranges::copy(generate_batch(model, head, {text}, options)[0], std::back_inserter(result));
  return result;
}

}  // namespace

std::vector<Tokens> generate(LanguageModel& model, const std::vector<Tokens>& prompts,
                             const GenerationOptions& options) {
  const torch::NoGradGuard no_grad;
  torch::Tensor head = model.output_weight();
  check_request(prompts, options, model.positions, head.size(0));
  std::vector<Tokens> results(prompts.size());
  if (prompts.empty() || options.max_tokens == 0) return results;

  const auto restore_mode =
      c10::make_scope_exit([&model, was_training = model.is_training()] { model.train(was_training); });
  model.eval();
  const FixedWeightsGuard fixed(model);
  const torch::DeviceType device = head.device().type();
  if (at::autocast::is_autocast_enabled(device)) head = head.to(at::autocast::get_autocast_dtype(device));

  // A batch's longest text sets LongRoPE's frequencies for all, so near the border each prompt runs alone.
  const int64_t border = longrope_border_of(model).value_or(model.positions);
  const auto stays_below = [&](const Tokens& prompt) { return options.max_tokens <= border - std::ssize(prompt) + 1; };
  if (border >= model.positions || std::ranges::all_of(prompts, stays_below)) {
    return generate_batch(model, head, prompts, options);
  }
  for (size_t row = 0; row < prompts.size(); ++row) {
    GenerationOptions own = options;
    if (options.on_token) own.on_token = [&](size_t /*alone*/, int64_t token) { options.on_token(row, token); };
    results[row] = generate_across(border, model, head, prompts[row], own);
  }
  return results;
}

}  // namespace heddle::models
