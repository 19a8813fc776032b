#include <ATen/ops/cat.h>
#include <heddle/autograd/layers/operations.h>
#include <heddle/autograd/layers/residual.h>
#include <heddle/autograd/mlp.h>
#include <heddle/autograd/saved/recipes.h>
#include <heddle/autograd/support/fused_operation.h>
#include <heddle/backends/mlp/adapters.h>
#include <heddle/cuda/mlp/activation.h>

namespace heddle {
namespace {

// The second GEMM never runs again. So the residual stream after an MLP is saved, and recomputation starts from there.
void offer_mlp(const backends::Mlp::Call& call, const backends::Mlp::Outputs& outputs) {
  autograd::offer_linear({{call.input, call.expand}}, outputs.expanded);
  autograd::offer_weight_copies(call.contract, outputs.contracted);
  autograd::Ledger::current()->offer_to_drop(outputs.activated);
}

const autograd::FusedOperation<backends::Mlp> kMlp("_mlp_forward", "_mlp_backward", offer_mlp);

// Under an ActivationBudget, each piece of the tokens is a node of its own, whose hidden tensor is restored alone.
// Returns the tokens in a piece, or 0 if the call stays whole.
int64_t piece_height(const backends::Mlp::Call& call) {
  const int64_t most_bytes = autograd::Ledger::piece_bytes();
  if (most_bytes == 0 || call.input.numel() == 0) return 0;
  constexpr int64_t kTile = 128;
  constexpr int64_t kMostPieces = 32;  // A piece's hidden tensor is then far smaller than the MLP's whole input.
  const int64_t rows = call.input.numel() / call.input.size(-1);
  const int64_t bytes = rows * call.expand.out_features().expect_int() * call.input.element_size();
  const int64_t pieces = std::min(1 + ((bytes - 1) / most_bytes), kMostPieces);
  const int64_t height = (rows + (pieces * kTile) - 1) / (pieces * kTile) * kTile;
  return height < rows ? height : 0;
}

at::Tensor run_mlp_in_pieces(const backends::Mlp::Call& call) {
  const int64_t height = piece_height(call);
  if (height == 0) return kMlp(call).contracted.output;
  std::vector<at::Tensor> outputs;
  for (const at::Tensor& input : call.input.flatten(0, -2).split(height)) {
    backends::Mlp::Call piece = call;
    piece.input = input;
    for (at::Tensor* mask : {&piece.expand.dropout_mask, &piece.contract.dropout_mask}) {
      if (mask->defined()) *mask = mask->flatten(0, -2).narrow(0, std::ssize(outputs) * height, input.size(0));
    }
    outputs.push_back(kMlp(piece).contracted.output);
  }
  return at::cat(outputs).unflatten(0, call.input.sizes().slice(0, call.input.dim() - 1));
}

cuda::mlp::Function kernel_function(const autograd::Checks& check, Activation activation) {
  switch (activation) {
    case Activation::kGelu:
      return cuda::mlp::Function::kGelu;
    case Activation::kGeluTanh:
      return cuda::mlp::Function::kGeluTanh;
    case Activation::kRelu:
      return cuda::mlp::Function::kRelu;
    case Activation::kSilu:
      return cuda::mlp::Function::kSilu;
  }
  C10_THROW_ERROR(ValueError, c10::str(check.function(), ": there is no activation ", static_cast<int>(activation)));
}

// `input` has the type that autocast gives it.
backends::Mlp::Call checked_mlp(const autograd::Checks& check, const at::Tensor& input, const LinearWeights& expand,
                                const LinearWeights& contract, Activation activation, bool gated) {
  const backends::Linear::Layer first = checked_linear(check, "expand.", input, expand);
  const c10::SymInt rows = first.out_features();
  check(rows > 0 && (!gated || rows % 2 == 0), "expand.weight must have rows, and an even number when gated, but is ",
        expand.weight.sym_sizes());
  const backends::Linear::Layer second =
      checked_linear(check, "contract.", autograd::stand_in_with_width(input, gated ? rows / 2 : rows), contract);
  backends::Mlp::Call call{{input, first, second}, {static_cast<int64_t>(kernel_function(check, activation)), gated}};
  call.expand.float8.is_on = call.contract.float8.is_on = first.float8.is_on && second.float8.is_on;
  call.contract.float8.scales_rows = true;
  call.expand.defers_update = expand.lora.blocks == 2 && backends::mlp::fuses_adapters(call);
  return call;
}

}  // namespace

at::Tensor fused_mlp(const at::Tensor& input, const LinearWeights& expand, const LinearWeights& contract,
                     Activation activation, bool gated) {
  const autograd::Checks check("fused_mlp");
  check.floats("input", input);
  check(input.dim() > 0, "input must be [..., E], but has no axes");
  return run_mlp_in_pieces(checked_mlp(check, autograd::autocast(input), expand, contract, activation, gated));
}

at::Tensor fused_mlp(Residual& residual, const NormWeights& norm, const LinearWeights& expand,
                     const LinearWeights& contract, Activation activation, bool gated) {
  autograd::PendingNorm pending(autograd::Checks("fused_mlp"), residual, norm);
  return run_mlp_after(pending, expand, contract, activation, gated);
}

at::Tensor autograd::run_mlp_after(PendingNorm& norm, const LinearWeights& expand, const LinearWeights& contract,
                                   Activation activation, bool gated) {
  backends::Mlp::Call call = checked_mlp(Checks("fused_mlp"), norm.stand_in(), expand, contract, activation, gated);
  // Each piece quantizes its own tokens, so that no copy of them all is held.
  call.input = piece_height(call) > 0 ? norm.run() : norm.run_for(call.expand);
  return run_mlp_in_pieces(call);
}

}  // namespace heddle
