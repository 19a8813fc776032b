#pragma once

// What the threads of `tiled` read of a call, and the workers that they run on it.

#include <heddle/backends/attention/cpu/schedule.h>
#include <heddle/backends/attention/cpu/tokens.h>
#include <heddle/cuda/dropout/bits.h>

#include <functional>
#include <limits>

namespace heddle::backends::tiled {

/// Returns all of one head's queries in a task's sequence.
inline Tokens queries_of(const Heads& tensor, const Task& task, int head) {
  return tensor.tokens(task.sequence.batch, head, task.sequence.query_offset, task.sequence.query_length);
}

/// Returns the rows of `task.keys`.
inline Tokens keys_of(const Heads& tensor, const Task& task) {
  return tensor.tokens(task.sequence.batch, task.key_head, task.sequence.key_offset + task.keys.begin,
                       task.keys.size());
}

/// The gradient of the keys or of the values.
struct KeyGradient {
  Heads tensor;
  Heads sums;  ///< float32 [1, 1, Schedule::sum_rows(), D], for the key heads that are split into parts

  [[nodiscard]] bool defined() const { return tensor.defined(); }

  /// Returns the rows for `task.keys`. The task must write all of them.
  [[nodiscard]] Tokens rows_of(const Task& task) const {
    return task.parts > 1 ? sums.tokens(0, 0, task.first_sum, task.keys.size()) : keys_of(tensor, task);
  }
};

/// A forward or a backward pass, with AttentionCall's meanings. Tensors with an entry for each query are [B, H, Sq, 1].
struct Pass {
  Geometry geometry;
  Heads query;
  Heads key;
  Heads value;
  Heads output;
  Heads shift;
  Heads log_sum;

  float scale;
  float softcap;
  const float* alibi_slopes;
  const float* sinks;
  Heads mask;
  Heads layout;  ///< has dense rows
  int block_size;
  double dropout_p;
  int64_t dropout_seed;
  cuda::dropout::Corner dropout_corner;

  /// The rest is for the backward pass. A gradient that nobody wants is not defined.
  Heads grad_output;
  Heads grad_lse;
  Heads grad_query;
  KeyGradient grad_key;
  KeyGradient grad_value;

  [[nodiscard]] float sink_of(int head) const {
    return sinks != nullptr ? sinks[head] : -std::numeric_limits<float>::infinity();
  }
};

/// A worker runs one thread's tasks, and keeps its matrices from one to the next.
using Worker = std::function<void(const Task&)>;

Worker many_queries_forward(const Pass& pass);
Worker many_queries_backward(const Pass& pass);
Worker few_queries_forward(const Pass& pass);
Worker few_queries_backward(const Pass& pass);

}  // namespace heddle::backends::tiled
