#include <heddle/examples/finetune/run/signals.h>

#include <csignal>

namespace heddle::finetune {
namespace {

volatile std::sig_atomic_t first_signal = 0;

void note_signal(int number) {
  if (first_signal == 0) first_signal = number;
  if (number != SIGPIPE) std::signal(SIGINT, SIG_DFL);
}

}  // namespace

void catch_output_signals() {
  std::signal(SIGPIPE, note_signal);
  std::signal(SIGXFSZ, SIG_IGN);
}

void catch_stop_signals() {
  for (const int number : {SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU}) std::signal(number, note_signal);
  // Under nohup, a run is meant to outlive its terminal.
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) std::signal(SIGHUP, note_signal);
}

int stop_signal() { return first_signal; }

}  // namespace heddle::finetune
