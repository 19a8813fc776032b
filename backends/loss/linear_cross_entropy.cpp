#include <ATen/TensorOperators.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/sum.h>
#include <heddle/backends/gemm/gemm.h>
#include <heddle/backends/loss/linear_cross_entropy.h>
#include <heddle/backends/runtime/stream_origin.h>

#include <algorithm>

namespace heddle::backends {
namespace {

using LossCall = LinearCrossEntropy::Call;

/// What one pass over all the logits writes, in the accumulation type. Each gradient is optional.
struct LossSweep {
  at::Tensor losses;
  at::Tensor grad_input;
  at::Tensor grad_weight;
  at::Tensor row_scales;  ///< the losses' gradient; ones by default
};

// A GPU's GEMMs are faster when the classes are a multiple of this.
c10::SymInt padded_classes(const LossCall& call) {
  constexpr int64_t kMultiple = 64;
  return (call.weight.sym_size(0) + (kMultiple - 1)) / kMultiple * kMultiple;
}

at::Tensor empty_grad_weight(const LossCall& call) {
  return call.input.new_empty_symint({padded_classes(call), call.input.sym_size(1)}, accumulation_type(call.input));
}

// Each chunk reads the weight twice and adds to its gradient, so it needs some thousand rows to keep a GPU busy.
int64_t chunk_rows(const LossCall& call, int64_t classes, bool on_gpu) {
  constexpr int64_t kTile = 128;
  const int64_t rows = call.input.size(0);
  int64_t logits = on_gpu ? 1 << 29 : 1 << 24;
  if (call.max_chunk_bytes > 0) logits = std::min(logits, call.max_chunk_bytes / call.input.element_size());
  const int64_t most = std::max(logits / classes, kTile);
  const int64_t wanted = std::min(std::max((rows + 3) / 4, 4 * kTile), most);
  const int64_t chunks = (rows + wanted - 1) / wanted;
  return std::min((rows + (chunks * kTile) - 1) / (chunks * kTile) * kTile, rows);
}

at::Tensor capped_logits(const at::Tensor& logits, double softcap) {
  const at::Tensor wide = logits.to(accumulation_type(logits));
  return softcap != 0 ? (wide / softcap).tanh() * softcap : wide;
}

void score_in_aten(const LossCall& call, const LinearCrossEntropy::Chunk& chunk) {
  const at::Tensor is_ignored = (chunk.target == call.ignore_index.expect_int()).unsqueeze(1);
  const at::Tensor column = chunk.target.unsqueeze(1).masked_fill(is_ignored, 0);
  const at::Tensor scores = capped_logits(chunk.logits, call.softcap);
  const at::Tensor log_probabilities = scores.log_softmax(1);
  chunk.losses.copy_(log_probabilities.gather(1, column).neg_().masked_fill_(is_ignored, 0).squeeze(1));
  if (!chunk.differentiates) return;
  const at::Tensor& gradient = log_probabilities.exp_();
  gradient.scatter_(1, column, gradient.gather(1, column) - 1);
  if (call.softcap != 0) gradient.mul_(1 - (scores / call.softcap).square_());
  at::Tensor scales = is_ignored.logical_not().to(gradient.scalar_type()) * chunk.scale;
  if (chunk.row_scales.defined()) scales = scales * chunk.row_scales.unsqueeze(1);
  at::Tensor result = chunk.logits;
  at::mul_out(result, gradient, scales);
}

// Returns the weight in the input's type, with rows of zeros up to `columns` classes.
at::Tensor padded_weight(const LossCall& call, int64_t columns) {
  const int64_t classes = call.weight.size(0);
  if (columns == classes) return call.weight.to(call.input.scalar_type());
  at::Tensor padded = call.input.new_empty({columns, call.weight.size(1)});
  padded.slice(0, 0, classes).copy_(call.weight);
  padded.slice(0, classes).zero_();
  return padded;
}

void sweep_all_rows(const LossCall& call, const LossSweep& sweep) {
  const int64_t rows = call.input.size(0);
  const bool has_kernel = kWithCuda && suits_kernels(call.input);
  const int64_t columns = has_kernel ? padded_classes(call).expect_int() : call.weight.size(0);
  if (sweep.grad_weight.defined()) sweep.grad_weight.slice(0, rows > 0 ? columns : 0).zero_();
  if (rows == 0) return;
  const at::Tensor weight = padded_weight(call, columns);

  // Most probabilities would underflow in float16. A gradient that arrives in backward has the loss scaler's factor.
  const bool lifts =
      call.input.scalar_type() == at::kHalf && gemm::sums_in_float32(call.input) && !sweep.row_scales.defined();
  const double scale = lifts ? 1 << 14 : 1;
  const int64_t height = chunk_rows(call, columns, call.input.is_cuda());
  const at::Tensor buffer = call.input.new_empty({height, columns});
  for (int64_t first = 0; first < rows; first += height) {
    const auto own = [&](const at::Tensor& all) { return all.defined() ? all.slice(0, first, first + height) : all; };
    const at::Tensor input = own(call.input);
    const LinearCrossEntropy::Chunk chunk{buffer.slice(0, 0, input.size(0)),
                                          own(call.target),
                                          own(sweep.losses),
                                          sweep.grad_input.defined() || sweep.grad_weight.defined(),
                                          scale,
                                          own(sweep.row_scales)};
    gemm::multiply(input, weight.t(), chunk.logits);
    if (!has_kernel) {
      score_in_aten(call, chunk);
    } else if constexpr (kWithCuda) {
      LinearCrossEntropy::score_cuda(call, chunk);
    }
    if (sweep.grad_input.defined()) gemm::multiply(chunk.logits, weight, own(sweep.grad_input), {1 / scale});
    if (!sweep.grad_weight.defined()) continue;
    const at::Tensor sum = sweep.grad_weight.slice(0, 0, columns);
    gemm::multiply(chunk.logits.t(), input, sum, {.factor = 1 / scale, .addend = first > 0 ? sum : at::Tensor()});
  }
}

// Checks the targets, and returns the rows that count if it pays to gather those. The host waits for the GPU here,
// which it cannot while a graph is captured.
at::Tensor rows_to_gather(const LossCall& call) {
  constexpr int64_t kLeastShare = 8;  // One row in so many must be ignored.
  const at::Tensor& target = call.target;
  if (target.numel() == 0 || capture_id(target.device()) != 0) return {};
  const at::Tensor is_ignored = target == call.ignore_index.expect_int();
  const at::Tensor counted = target.masked_fill(is_ignored, 0);
  const at::Tensor facts = at::stack({is_ignored.sum(), counted.min(), counted.max()}).cpu();
  const auto* const numbers = facts.const_data_ptr<int64_t>();
  TORCH_CHECK_VALUE(numbers[1] >= 0 && numbers[2] < call.weight.size(0), "linear_cross_entropy: a target is ",
                    numbers[1] < 0 ? numbers[1] : numbers[2], ", but the weight has ", call.weight.size(0),
                    " classes, and ignore_index is ", call.ignore_index);
  return numbers[0] * kLeastShare >= target.numel() ? is_ignored.logical_not().nonzero().squeeze(1) : at::Tensor();
}

void sweep_counted_rows(const LossCall& call, const LossSweep& sweep) {
  const at::Tensor rows = rows_to_gather(call);
  if (!rows.defined()) return sweep_all_rows(call, sweep);
  LossCall gathered = call;
  gathered.input = call.input.index_select(0, rows);
  gathered.target = call.target.index_select(0, rows);
  LossSweep part{sweep.losses.new_empty(rows.sizes()), {}, sweep.grad_weight};
  if (sweep.grad_input.defined()) part.grad_input = sweep.grad_input.new_empty(gathered.input.sizes());
  if (sweep.row_scales.defined()) part.row_scales = sweep.row_scales.index_select(0, rows);
  sweep_all_rows(gathered, part);
  sweep.losses.zero_().index_copy_(0, rows, part.losses);
  if (sweep.grad_input.defined()) sweep.grad_input.zero_().index_copy_(0, rows, part.grad_input);
}

LossCall with_rounded_weight(LossCall call, const LinearCrossEntropy::Outputs& outputs) {
  if (outputs.rounded_weight.defined()) call.weight = outputs.rounded_weight;
  return call;
}

at::Tensor empty_losses(const LossCall& call) { return empty_contiguous(call.target, accumulation_type(call.input)); }

}  // namespace

LinearCrossEntropy::Outputs LinearCrossEntropy::compose(const Call& call) {
  const at::Tensor scores =
      capped_logits(at::linear(call.input, call.weight.to(call.input.scalar_type())), call.softcap);
  return {at::cross_entropy_loss_symint(scores, call.target, {},
                                        call.is_summed ? at::Reduction::Sum : at::Reduction::None, call.ignore_index)};
}

LinearCrossEntropy::Outputs LinearCrossEntropy::empty_outputs(const Call& call) {
  if (!call.is_summed) {
    const bool rounds = call.weight.scalar_type() != call.input.scalar_type();
    return {.loss = empty_losses(call),
            .rounded_weight = rounds ? empty_contiguous(call.weight, call.input.scalar_type()) : at::Tensor()};
  }
  const at::ScalarType type = accumulation_type(call.input);
  return {call.input.new_empty({}, type),
          call.expects_input_gradient ? empty_contiguous(call.input, type) : at::Tensor(),
          call.expects_weight_gradient ? empty_grad_weight(call) : at::Tensor()};
}

int64_t LinearCrossEntropy::workspace_bytes(const Call& call, bool is_backward) {
  if ((is_backward && call.is_summed) || call.input.size(0) == 0) return 0;
  const int64_t columns = padded_classes(call).expect_int();
  const int64_t weights = columns * call.input.size(1);
  const bool copies_weight = columns != call.weight.size(0) || call.weight.scalar_type() != call.input.scalar_type();
  // The rows that count may be gathered, with their gradient.
  const int64_t in_input_type =
      (chunk_rows(call, columns, /*on_gpu=*/true) * columns) + (copies_weight ? weights : 0) + call.input.numel();
  const int64_t in_float32 = call.input.numel() + (is_backward ? call.input.numel() + weights : 0);
  return (in_input_type * call.input.element_size()) + (in_float32 * int64_t{sizeof(float)});
}

void LinearCrossEntropy::forward(const Call& call, const Outputs& outputs) {
  const at::Tensor losses = call.is_summed ? empty_losses(call) : outputs.loss;
  if (outputs.rounded_weight.defined()) outputs.rounded_weight.copy_(call.weight);
  sweep_counted_rows(with_rounded_weight(call, outputs), {losses, outputs.input_gradient, outputs.weight_gradient});
  if (at::Tensor sum = outputs.loss; call.is_summed) at::sum_out(sum, losses, 0);
}

void LinearCrossEntropy::backward(const Call& call, const Outputs& outputs, const Outputs& incoming,
                                  const Inputs& gradients, const Inputs& addends) {
  const bool is_precomputed = (!gradients.input.defined() || outputs.input_gradient.defined()) &&
                              (!gradients.weight.defined() || outputs.weight_gradient.defined());
  LossSweep sweep{{}, outputs.input_gradient, outputs.weight_gradient};
  if (!is_precomputed) {
    sweep = {empty_losses(call), empty_contiguous(gradients.input, accumulation_type(call.input)),
             gradients.weight.defined() ? empty_grad_weight(call) : at::Tensor(),
             incoming.loss.expand_as(call.target).contiguous()};
    sweep_counted_rows(with_rounded_weight(call, outputs), sweep);
  }
  const auto write = [&](at::Tensor gradient, const at::Tensor& padded, bool accumulates) {
    if (!gradient.defined()) return;
    const at::Tensor found = padded.slice(0, 0, gradient.size(0));
    if (accumulates) {
      is_precomputed ? gradient.addcmul_(found, incoming.loss) : gradient.add_(found);
    } else {
      is_precomputed ? at::mul_out(gradient, found, incoming.loss) : gradient.copy_(found);
    }
  };
  write(gradients.input, sweep.grad_input, /*accumulates=*/false);
  write(gradients.weight, sweep.grad_weight, addends.weight.defined());
}

}  // namespace heddle::backends
