#include <heddle/examples/finetune/tasks/vocabulary.h>
#include <heddle/examples/predict/predictions.h>
#include <heddle/examples/predict/prepared_input.h>
#include <heddle/examples/support/printable.h>
#include <heddle/models/generation.h>
#include <heddle/training/autocast.h>
#include <torch/torch.h>

namespace heddle::predict {
namespace {

// Most CPUs are faster in float32, whatever the run took. A run in FP8 also evaluates in bfloat16.
at::ScalarType compute_type_of(const TrainedModel& trained, const Request& request) {
  std::string precision = request.precision;
  if (precision == "auto") {
    if (request.device.is_cpu()) return at::kFloat;
    precision = finetune::text_at(trained.run_config(), "train.precision").value_or("auto");
  }
  if (precision == "float32") return at::kFloat;
  return precision == "float16" ? at::kHalf : at::kBFloat16;
}

// `rows` has each prompt's `place` in its file, its `text`, and its `length` in `tokens`.
std::vector<models::Tokens> split_prompts(const nlohmann::json& rows, const at::Tensor& tokens, int64_t positions) {
  std::vector<models::Tokens> prompts;
  int64_t start = 0;
  for (const nlohmann::json& row : rows) {
    const auto length = row.at("length").get<int64_t>();
    TORCH_CHECK(length <= positions, row.at("place").get<std::string>(), ": the prompt has ", length,
                " tokens, but the model takes from 1 to ", positions);
    prompts.push_back(finetune::tokens_in(tokens.narrow(0, start, length)));
    start += length;
  }
  return prompts;
}

void print_as_it_comes(models::LanguageModel& model, const models::Tokens& prompt,
                       const finetune::Vocabulary& vocabulary, models::GenerationOptions options) {
  // A character may be spread over several tokens, so text is shown only up to an ASCII one.
  std::string pending;
  const auto show = [&] { programs::print_result(programs::printable(std::exchange(pending, ""), "\n\t")); };
  options.on_token = [&](size_t /*prompt*/, int64_t token) {
    if (!vocabulary.is_end(token)) pending += vocabulary.decode({token});
    if (!pending.empty() && isascii(pending.back()) != 0) show();
  };
  models::generate(model, {prompt}, options);
  pending += '\n';
  show();
}

// Returns the next batch. Long prompts make it smaller, so that its activations and its cache stay within bounds.
std::vector<models::Tokens> batch_from(const std::vector<models::Tokens>& prompts, size_t first,
                                       const Request& request) {
  constexpr int64_t kMostTokens = 32768;
  std::vector<models::Tokens> batch;
  int64_t longest = 0;
  for (size_t next = first; next < prompts.size() && std::ssize(batch) < request.batch_size; ++next) {
    longest = std::max(longest, std::ssize(prompts[next]) + std::min(request.max_tokens, kMostTokens));
    if (!batch.empty() && (std::ssize(batch) + 1) * longest > kMostTokens) break;
    batch.push_back(prompts[next]);
  }
  return batch;
}

void print_line(const nlohmann::json& row, models::Tokens tokens, const finetune::Vocabulary& vocabulary) {
  const bool has_stopped = !tokens.empty() && vocabulary.is_end(tokens.back());
  if (has_stopped) tokens.pop_back();
  const nlohmann::ordered_json line{{"prompt", row.at("text").get<std::string>()},
                                    {"completion", vocabulary.decode(tokens)},
                                    {"finish_reason", has_stopped ? "stop" : "length"}};
  programs::print_result(line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n');
}

}  // namespace

void complete_prompts(TrainedModel& trained, const Request& request) {
  const auto& config = trained.read_config<models::LanguageModelConfig>();
  const PreparedInput input(trained, {{request.prompts ? "path" : "prompt", request.prompts.value_or(request.input)},
                                      {"encoding", request.encoding},
                                      {"text_column", request.text_column},
                                      {"chat", request.is_chat},
                                      {"system", request.system ? nlohmann::json(*request.system) : nlohmann::json()}});
  const finetune::Vocabulary vocabulary(input.data(), trained.trained_end_tokens());
  models::GenerationOptions options = vocabulary.limiting(trained.source().generation_options(request.temperature));
  options.max_tokens = request.max_tokens;
  options.top_k = request.top_k.value_or(options.top_k);
  options.top_p = request.top_p.value_or(options.top_p);
  const nlohmann::json rows = finetune::read_json(input.data().file("prompts.json"));
  const std::vector<models::Tokens> prompts =
      split_prompts(rows, input.data().map("tokens.bin", torch::kInt), config.positions);

  const at::ScalarType type = compute_type_of(trained, request);
  const auto build = [&](models::BuildOptions how) {
    how.is_frozen = true;
    return config.build(how);
  };
  const auto model = trained.load(request.device, build, type);
  torch::manual_seed(request.seed);
  const AutocastGuard autocast(request.device.type(), type);
  if (!request.prompts) return print_as_it_comes(*model, prompts[0], vocabulary, options);
  for (size_t next = 0; next < prompts.size();) {
    for (const models::Tokens& result : models::generate(*model, batch_from(prompts, next, request), options)) {
      print_line(rows[next++], result, vocabulary);
    }
  }
}

}  // namespace heddle::predict
