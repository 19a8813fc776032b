#include <ATen/TensorOperators.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <heddle/backends/gemm/nf4.h>
#include <heddle/backends/runtime/kernels.h>
#include <heddle/cuda/quantize/nf4_format.h>
#include <heddle/cuda/runtime/portable.h>

#include <cstddef>

namespace heddle::backends::gemm {
namespace {

namespace nf4 = cuda::nf4;

constexpr int64_t kNf4GroupBytes = sizeof(nf4::Maxima);
constexpr int64_t kNf4FirstRoot = offsetof(nf4::Maxima, roots);

int64_t count_nf4_groups(int64_t weights) { return cuda::ceil_div<int64_t>(weights, nf4::kGroupSize); }

// The levels are filled in one by one, since a CUDA graph cannot capture a copy from the host.
at::Tensor nf4_levels(at::Device device) {
  std::vector<at::Tensor> levels;
  for (const float level : nf4::kLevels.values)
    levels.push_back(at::full({}, level, at::dtype(at::kFloat).device(device)));
  return at::stack(levels);
}

// Returns [blocks, 64] from [weights], with zeros after the last weight.
at::Tensor in_nf4_blocks(const at::Tensor& weights) {
  const int64_t lacking = (nf4::kBlockSize - (weights.numel() % nf4::kBlockSize)) % nf4::kBlockSize;
  return (lacking > 0 ? at::constant_pad_nd(weights, {0, lacking}) : weights).view({-1, nf4::kBlockSize});
}

// Returns the scales for the blocks' maxima [blocks].
at::Tensor encode_nf4_maxima(const at::Tensor& maxima, int64_t groups) {
  const at::Tensor repeated = maxima[-1].expand({(groups * nf4::kBlocksPerGroup) - maxima.numel()});
  const at::Tensor grouped = at::cat({maxima, repeated}).view({groups, nf4::kBlocksPerGroup});
  const at::Tensor least = grouped.amin(1, /*keepdim=*/true);
  const at::Tensor unit = (grouped.amax(1, /*keepdim=*/true) - least) * nf4::kUnitPart;
  // The CPU's square root in float32 is not always rounded correctly.
  const at::Tensor roots = ((grouped - least) / unit.clamp_min(nf4::kLeastDivisor)).to(at::kDouble).sqrt();
  const at::Tensor rounded = roots.to(at::kFloat).round().clamp_max(nf4::kLargestRoot);
  return at::cat({at::cat({least, unit}, 1).view(at::kByte), rounded.to(at::kByte)}, 1);
}

// Returns the maxima [blocks, 1] of all the groups' blocks.
at::Tensor decode_nf4_maxima(const at::Tensor& scales) {
  const at::Tensor floats = scales.slice(1, 0, kNf4FirstRoot).clone(at::MemoryFormat::Contiguous).view(at::kFloat);
  const at::Tensor roots = scales.slice(1, kNf4FirstRoot).to(at::kFloat);
  return ((roots * roots * floats.slice(1, 1)) + floats.slice(1, 0, 1)).reshape({-1, 1});
}

void compose_nf4_encoding(const at::Tensor& matrix, const Operand& operand) {
  const at::Tensor blocks = in_nf4_blocks(matrix.flatten().to(at::kFloat));
  const at::Tensor maxima = blocks.abs().amax(1, /*keepdim=*/true);
  const at::Tensor levels = nf4_levels(matrix.device());
  const at::Tensor midpoints = (levels.slice(0, 0, -1) + levels.slice(0, 1)) / 2;
  const at::Tensor scaled = blocks * maxima.clamp_min(nf4::kLeastDivisor).reciprocal();
  const at::Tensor pairs = at::bucketize(scaled, midpoints, /*out_int32=*/true).to(at::kByte).view({-1, 2});
  const at::Tensor bytes = (pairs.select(1, 0) * nf4::kLevelCount) + pairs.select(1, 1);
  operand.values.copy_(bytes.slice(0, 0, operand.values.numel()).view_as(operand.values));
  operand.scales.copy_(encode_nf4_maxima(maxima.flatten(), operand.scales.size(0)));
}

// A byte's two levels are looked up together, as one 64-bit word.
void compose_nf4_decoding(const Operand& operand, const at::Tensor& matrix) {
  const at::Tensor levels = nf4_levels(matrix.device()).expand({nf4::kLevelCount, nf4::kLevelCount});
  const at::Tensor pairs = at::stack({levels.t(), levels}, 2).flatten().view(at::kLong);
  const at::Tensor blocks = in_nf4_blocks(pairs.gather(0, operand.values.flatten().to(at::kLong)).view(at::kFloat));
  blocks.mul_(decode_nf4_maxima(operand.scales).slice(0, 0, blocks.size(0)));
  matrix.copy_(blocks.flatten().slice(0, 0, matrix.numel()).view_as(matrix));
}

}  // namespace

Operand encode_nf4(const at::Tensor& matrix) {
  TORCH_CHECK_VALUE(matrix.is_floating_point() && matrix.dim() == 2 && matrix.size(1) % 2 == 0,
                    "NF4 takes a float matrix with an even number of columns, since a byte holds two weights, but got ",
                    matrix.scalar_type(), " ", matrix.sizes());
  const at::TensorOptions bytes = matrix.options().dtype(at::kByte);
  Operand operand(at::empty({matrix.size(0), matrix.size(1) / 2}, bytes),
                  at::empty({count_nf4_groups(matrix.numel()), kNf4GroupBytes}, bytes), WeightFormat::kNf4);
  if (matrix.is_meta() || matrix.numel() == 0) return operand;
  const at::Tensor dense = matrix.detach().contiguous();
  if constexpr (kWithCuda) {
    if (suits_kernels(dense) && encode_nf4_cuda(dense, operand)) return operand;
  }
  compose_nf4_encoding(dense, operand);
  return operand;
}

bool is_well_formed_nf4(const Operand& operand) {
  return operand.values.scalar_type() == at::kByte && operand.scales.scalar_type() == at::kByte &&
         operand.scales.sizes().equals({count_nf4_groups(2 * operand.values.numel()), kNf4GroupBytes});
}

at::Tensor decode_nf4(const Operand& operand, at::ScalarType type) {
  const at::Tensor& values = operand.values;
  const at::Tensor& scales = operand.scales;
  const int64_t groups = count_nf4_groups(2 * values.numel());
  TORCH_CHECK_VALUE(is_well_formed_nf4(operand), "an NF4 weight must be uint8 with uint8 scales [", groups, ", ",
                    kNf4GroupBytes, "], but is ", values.scalar_type(), " with ", scales.scalar_type(), " ",
                    scales.sizes());
  at::Tensor matrix = at::empty({values.size(0), 2 * values.size(1)}, values.options().dtype(type));
  if (matrix.is_meta() || matrix.numel() == 0) return matrix;
  const Operand dense(values.contiguous(), scales.contiguous(), WeightFormat::kNf4);
  if constexpr (kWithCuda) {
    if (suits_kernels(matrix) && decode_nf4_cuda(dense, matrix)) return matrix;
  }
  compose_nf4_decoding(dense, matrix);
  return matrix;
}

}  // namespace heddle::backends::gemm
