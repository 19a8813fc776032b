#include <heddle/core/files.h>
#include <heddle/examples/finetune/run/log.h>
#include <heddle/examples/finetune/run/saved_run.h>

#include <cmath>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

namespace heddle::finetune {
namespace {

// Prints the scores after a heading, and returns them as JSON.
nlohmann::ordered_json show_scores(const std::string& heading, int64_t step, const Scores& scores) {
  nlohmann::ordered_json line{{"step", step}};
  std::cout << heading << std::fixed << std::setprecision(4);
  for (const auto& [name, value] : scores) {
    line[name] = value;
    std::cout << "  " << name << " " << value;
  }
  std::cout << '\n' << std::flush;
  return line;
}

}  // namespace

RunLog::RunLog(std::filesystem::path folder, int64_t first_step, int64_t total_steps, std::string unit)
    : folder_(std::move(folder)),
      total_steps_(total_steps),
      unit_(std::move(unit)),
      training_(truncate_after(saved::kMetrics, first_step)),
      // Scores at the last step are taken again.
      held_out_(truncate_after(saved::kHeldOut, first_step > 0 ? std::min(first_step, total_steps - 1) : -1)) {}

std::vector<LossPoint> RunLog::truncate_after(const char* file, int64_t last_step) const {
  std::vector<LossPoint> points;
  std::string remaining;
  std::ifstream stream(folder_ / file);
  for (std::string line; std::getline(stream, line);) {
    // A killed run may have left half a line.
    nlohmann::json record = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!record.is_object() || !record["step"].is_number() || record["step"] > last_step) continue;
    if (record["loss"].is_number()) points.push_back({record["step"], record["loss"]});
    remaining += line + "\n";
  }
  write_file(folder_ / file, remaining);
  return points;
}

void RunLog::record_steps(const std::vector<StepRecord>& records, int64_t units,
                          std::chrono::duration<double> elapsed) {
  const auto count = static_cast<double>(records.size());
  const int64_t speed = std::llround(static_cast<double>(units) / elapsed.count());
  double mean_loss = 0;
  std::string lines;
  for (const StepRecord& record : records) {
    nlohmann::ordered_json line{{"step", record.step}, {"epoch", record.epoch}, {"loss", record.loss}};
    for (const auto& [name, value] : record.metrics) line[name] = value;
    line["learning_rate"] = record.learning_rate;
    line[unit_ + "_per_second"] = speed;
    lines += line.dump() + "\n";
    training_.push_back({record.step, record.loss});
    mean_loss += record.loss / count;
  }
  append(saved::kMetrics, lines);
  const int64_t seconds_left =
      std::llround(elapsed.count() / count * static_cast<double>(total_steps_ - records.back().step));
  std::cout << "step " << records.back().step << "/" << total_steps_ << "  epoch " << std::fixed << std::setprecision(2)
            << records.back().epoch << "  loss " << std::setprecision(4) << mean_loss << "  " << speed << " " << unit_
            << "/s  " << seconds_left / 60 << ":" << std::setfill('0') << std::setw(2) << seconds_left % 60 << " left\n"
            << std::flush;
}

std::string RunLog::record_scores(int64_t step, const Scores& scores) {
  const std::string later = step < total_steps_ ? c10::str("held out, at step ", step, ":") : "held out, after: ";
  std::string text = show_scores(held_out_.empty() ? "held out, before:" : later, step, scores).dump() + "\n";
  append(saved::kHeldOut, text);
  held_out_.push_back({step, scores.at("loss")});
  plot();
  return text;
}

std::string RunLog::record_best(int64_t step, const Scores& scores, const std::string& last) {
  nlohmann::ordered_json line = show_scores(c10::str("saving the best model, of step ", step, ":"), step, scores);
  line["last"] = nlohmann::ordered_json::parse(last);
  return line.dump() + "\n";
}

void RunLog::plot() const { write_file(folder_ / "loss.svg", plot_losses(training_, held_out_)); }

void RunLog::append(const char* file, const std::string& lines) const {
  std::ofstream stream(folder_ / file, std::ios::app);
  if (!(stream << lines << std::flush)) {
    throw std::runtime_error("cannot write " + (folder_ / file).string() + ": " +
                             std::generic_category().message(errno));
  }
}

}  // namespace heddle::finetune
