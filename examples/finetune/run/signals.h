#pragma once

// Signals that ask a run to save and stop after its step.

namespace heddle::finetune {

/// Makes a closed pipe such a request, and a limit on file sizes an error like a full disk. Either may come at any
/// moment.
void catch_output_signals();

/// Makes requests of Ctrl-C, SIGTERM, a closed terminal and a batch system's warnings. A second Ctrl-C ends the process
/// at once.
void catch_stop_signals();

/// Returns the first signal that has asked to stop, or 0.
int stop_signal();

}  // namespace heddle::finetune
