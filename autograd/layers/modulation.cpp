#include <ATen/TensorOperators.h>
#include <heddle/autograd/layers/modulation.h>
#include <heddle/autograd/layers/operations.h>

namespace heddle::autograd {

at::Tensor per_sample(const Checks& check, std::string_view name, const at::Tensor& values, const at::Tensor& input) {
  if (!values.defined()) return values;
  check.floats(name, values);
  check.same_device(name, values, "the input", input);
  check(input.dim() >= 2, name, " has a row for each sample, so the input must be [B, ..., E], but is ",
        input.sym_sizes());
  at::Tensor rows = values;
  while (values.dim() == 2 && rows.dim() < input.dim()) rows = rows.unsqueeze(1);
  check(rows.dim() == input.dim() && rows.sym_size(-1) == input.sym_size(-1) &&
            (rows.sym_size(0) == input.sym_size(0) || rows.sym_size(0) == 1) &&
            rows.sym_numel() == rows.sym_size(0) * rows.sym_size(-1),
        name, " must be [B, E] = [", input.sym_size(0), ", ", input.sym_size(-1), "] or [B, 1, ..., E], but is ",
        values.sym_sizes());
  return rows;
}

backends::Norm::Call modulated_norm(const Checks& check, const at::Tensor& input, const NormWeights& norm,
                                    bool rounds) {
  backends::Norm::Call call = checked_norm(check, "", {input, norm.weight, norm.bias}, norm.type, norm.eps, rounds);
  const at::ScalarType wide = accumulation_type(input);
  if (const at::Tensor scale = per_sample(check, "scale", norm.scale, input); scale.defined()) {
    if (call.bias.defined()) call.bias = call.bias * (scale.to(wide) + 1);
    if (call.weight.defined()) {
      call.weight = (call.weight.to(wide) + std::exchange(call.weight_offset, 0)) * (scale.to(wide) + 1);
    } else {
      call.weight = scale;  // Without a weight, `weight_offset` is the 1 of 1 + scale.
    }
  }
  if (const at::Tensor shift = per_sample(check, "shift", norm.shift, input); shift.defined()) {
    call.bias = call.bias.defined() ? call.bias + shift.to(wide) : shift;
  }
  return call;
}

}  // namespace heddle::autograd
