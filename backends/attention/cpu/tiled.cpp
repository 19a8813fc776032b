#include <ATen/Parallel.h>
#include <heddle/backends/attention/cpu/pass.h>
#include <heddle/backends/attention/cpu/tiled.h>
#include <heddle/backends/attention/geometry.h>

#include <atomic>

namespace heddle::backends::tiled {
namespace {

/// A tensor of three axes has one channel.
Heads view_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  // Inputs are only read, and asking for mutable data would copy a tensor that is shared until written.
  Heads heads{static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr())), tensor.scalar_type(),
              tensor.dim() == 4 ? tensor.size(3) : 1};
  for (int axis = 0; axis < tensor.dim(); ++axis)
    heads.strides.at(axis) = tensor.size(axis) == 1 ? 0 : tensor.stride(axis);
  return heads;
}

const float* floats_of(const at::Tensor& tensor) { return tensor.defined() ? tensor.const_data_ptr<float>() : nullptr; }

at::Tensor dense_layout(const AttentionCall& call) {
  return call.layout.defined() && call.layout.stride(3) != 1 ? call.layout.contiguous() : call.layout;
}

Pass pass_of(const AttentionCall& call, const at::Tensor& layout, const AttentionResult& result) {
  return {.geometry = geometry_of(call),
          .query = view_of(call.query),
          .key = view_of(call.key),
          .value = view_of(call.value),
          .output = view_of(result.output),
          .shift = view_of(result.row_stats[0]),
          .log_sum = view_of(result.row_stats[1]),
          .scale = static_cast<float>(call.scale()),
          .softcap = static_cast<float>(call.softcap),
          .alibi_slopes = floats_of(call.alibi_slopes),
          .sinks = floats_of(call.sinks),
          .mask = view_of(call.mask),
          .layout = view_of(layout),
          .block_size = layout.defined() ? static_cast<int>(call.block_size) : 0,
          .dropout_p = call.dropout_p,
          .dropout_seed = call.dropout_p > 0 ? *call.dropout_seed.const_data_ptr<int64_t>() : 0,
          .dropout_corner = dropout_corner_of(call)};
}

/// Has each thread make a worker, and run tasks on it until none is left.
void run_tasks(const Schedule& schedule, const std::function<Worker()>& make_worker) {
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, schedule.size(), 1, [&](int64_t, int64_t) {
    const Worker worker = make_worker();
    for (int64_t number = next++; number < schedule.size(); number = next++) worker(schedule[number]);
  });
}

/// Fills the rows of a [1, H, tokens, ...] tensor that come after the last of the packed sequences.
void fill_past_sequences(const at::Tensor& tensor, const at::Tensor& starts, double value) {
  if (!tensor.defined() || !starts.defined()) return;
  const int owned = starts.const_data_ptr<int>()[starts.numel() - 1];
  if (owned < tensor.size(2)) tensor.slice(2, owned).fill_(value);
}

/// Writes zeros for the keys of a task's sequence that are not in `task.keys`.
void zero_unseen_keys(const KeyGradient& gradient, const Task& task) {
  if (!gradient.defined() || task.part > 0) return;
  const Sequence& sequence = task.sequence;
  const Tokens all = gradient.tensor.tokens(sequence.batch, task.key_head, sequence.key_offset, sequence.key_rows);
  set_to_zero(all.slice(0, task.keys.begin));
  set_to_zero(all.slice(task.keys.end, all.count));
}

at::Tensor empty_sums(const at::Tensor& gradient, const Schedule& schedule) {
  if (!gradient.defined() || schedule.sum_rows() == 0) return {};
  return gradient.new_empty({1, 1, schedule.sum_rows(), gradient.size(3)}, at::kFloat);
}

void add_up_parts(const at::Tensor& gradient, const at::Tensor& sums, const Schedule& schedule) {
  for (int64_t number = 0; sums.defined() && number < schedule.size(); ++number) {
    const Task task = schedule[number];
    if (task.parts == 1 || task.part > 0) continue;
    const int64_t rows = task.keys.size();
    const at::Tensor parts = sums[0][0].narrow(0, task.first_sum, task.parts * rows).unflatten(0, {task.parts, rows});
    gradient[task.sequence.batch][task.key_head]
        .narrow(0, task.sequence.key_offset + task.keys.begin, rows)
        .copy_(parts.sum(0));
  }
}

}  // namespace

Refusal limits(const AttentionCall& call) {
  if (!call.query.is_cpu()) return c10::str("it needs CPU tensors, and these are on ", call.query.device());
  if (call.query.sym_size(3) == 0 || call.value.sym_size(3) == 0) return "it takes no head size of 0";
  return refuse_huge_counts(call);
}

void forward(const AttentionCall& call, const AttentionResult& result) {
  const at::Tensor layout = dense_layout(call);
  const Pass pass = pass_of(call, layout, result);
  run_tasks(Schedule(pass.geometry, pass.block_size, at::get_num_threads(), /*is_backward=*/false), [&] {
    return [few = few_queries_forward(pass), many = many_queries_forward(pass)](const Task& task) {
      (task.has_few_queries ? few : many)(task);
    };
  });
  if (!call.is_packed()) return;
  fill_past_sequences(result.output, call.query_starts, 0);
  fill_past_sequences(result.row_stats[0], call.query_starts, 0);
  fill_past_sequences(result.row_stats[1], call.query_starts, -std::numeric_limits<double>::infinity());
}

void backward(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& gradients) {
  const at::Tensor layout = dense_layout(call);
  Pass pass = pass_of(call, layout, result);
  const Schedule schedule(pass.geometry, pass.block_size, at::get_num_threads(), /*is_backward=*/true);
  const at::Tensor key_sums = empty_sums(gradients.key, schedule);
  const at::Tensor value_sums = empty_sums(gradients.value, schedule);
  pass.grad_output = view_of(gradients.output);
  pass.grad_lse = view_of(gradients.lse);
  pass.grad_query = view_of(gradients.query);
  pass.grad_key = {view_of(gradients.key), view_of(key_sums)};
  pass.grad_value = {view_of(gradients.value), view_of(value_sums)};
  run_tasks(schedule, [&] {
    return [&pass, few = few_queries_backward(pass), many = many_queries_backward(pass)](const Task& task) {
      (task.has_few_queries ? few : many)(task);
      zero_unseen_keys(pass.grad_key, task);
      zero_unseen_keys(pass.grad_value, task);
    };
  });
  add_up_parts(gradients.key, key_sums, schedule);
  add_up_parts(gradients.value, value_sums, schedule);
  fill_past_sequences(gradients.query, call.query_starts, 0);
  fill_past_sequences(gradients.key, call.key_starts, 0);
  fill_past_sequences(gradients.value, call.key_starts, 0);
}

}  // namespace heddle::backends::tiled
