#include <heddle/core/files.h>
#include <heddle/examples/finetune/run_log.h>

#include <cmath>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

namespace heddle::finetune {
namespace {

constexpr const char* kMetrics = "metrics.jsonl";
constexpr const char* kHeldOut = "held_out.jsonl";

}  // namespace

bool RunLog::holds_a_run(const std::filesystem::path& folder) {
  return std::filesystem::exists(folder / kMetrics) || std::filesystem::exists(folder / "model") ||
         std::filesystem::exists(folder / "config.yaml");
}

RunLog::RunLog(std::filesystem::path folder, int64_t total_steps, std::string unit)
    : folder_(std::move(folder)), total_steps_(total_steps), unit_(std::move(unit)) {
  write_file(folder_ / kMetrics, "");
  write_file(folder_ / kHeldOut, "");
}

void RunLog::record_steps(const std::vector<StepRecord>& records, int64_t units,
                          std::chrono::duration<double> elapsed) {
  const auto count = static_cast<double>(records.size());
  const int64_t speed = std::llround(static_cast<double>(units) / elapsed.count());
  double mean_loss = 0;
  std::string lines;
  for (const StepRecord& record : records) {
    const nlohmann::ordered_json line{{"step", record.step},
                                      {"loss", record.loss},
                                      {"gradient_norm", record.gradient_norm},
                                      {"learning_rate", record.learning_rate},
                                      {unit_ + "_per_second", speed}};
    lines += line.dump() + "\n";
    training_.push_back({record.step, record.loss});
    mean_loss += record.loss / count;
  }
  append(kMetrics, lines);
  const int64_t seconds_left =
      std::llround(elapsed.count() / count * static_cast<double>(total_steps_ - records.back().step));
  std::cout << "step " << records.back().step << "/" << total_steps_ << "  loss " << std::fixed << std::setprecision(4)
            << mean_loss << "  " << speed << " " << unit_ << "/s  " << seconds_left / 60 << ":" << std::setfill('0')
            << std::setw(2) << seconds_left % 60 << " left\n"
            << std::flush;
}

void RunLog::record_scores(int64_t step, const Scores& scores) {
  nlohmann::ordered_json line{{"step", step}};
  std::cout << (held_out_.empty() ? "held out, before:" : "held out, after: ") << std::fixed << std::setprecision(4);
  for (const auto& [name, value] : scores) {
    line[name] = value;
    std::cout << "  " << name << " " << value;
  }
  std::cout << '\n' << std::flush;
  append(kHeldOut, line.dump() + "\n");
  held_out_.push_back({step, scores.at("loss")});
  write_file(folder_ / "loss.svg", plot_losses(training_, held_out_));
}

void RunLog::append(const char* file, const std::string& lines) const {
  std::ofstream stream(folder_ / file, std::ios::app);
  if (!(stream << lines << std::flush)) {
    throw std::runtime_error("cannot write " + (folder_ / file).string() + ": " +
                             std::generic_category().message(errno));
  }
}

}  // namespace heddle::finetune
