#include <heddle/backends/attention/flash/families.h>
#include <heddle/backends/runtime/kernels.h>
#include <heddle/core/attention/heads.h>
#include <heddle/cuda/attention/params.h>

namespace heddle::backends::flash {
namespace {

using cuda::attention::kMaxHeadDim;
using cuda::attention::kMaxNarrowHeadDim;

constexpr Features kFloat32{Feature::kFloat32};

// The general families take any lengths. The first that fits is the fastest.
constexpr std::array kGeneralFamilies{
    Family{Mainloop::kHopper, kDenseFeatures, kMaxHeadDim},
    Family{Mainloop::kHopper, kSparseFeatures, kMaxNarrowHeadDim},
    Family{Mainloop::kHopper, kCompiledFeatures, kMaxNarrowHeadDim},
    Family{Mainloop::kSm80, kDenseFeatures | kFloat32, kMaxNarrowHeadDim},
    Family{Mainloop::kSm80, kSparseFeatures | kFloat32, kMaxNarrowHeadDim},
    Family{Mainloop::kSm80, kCompiledFeatures | kFloat32, kMaxNarrowHeadDim},
};

// The few-keys kernels have no registers left for the soft cap's derivative, and sum delta over the call's own keys.
constexpr Family kFewKeys{Mainloop::kFewKeys, kDenseFeatures - Features{Feature::kSoftcap, Feature::kOrigin}, 64};

// Decoding has only a forward pass.
constexpr Family kDecode{
    Mainloop::kDecode,
    {Feature::kGroupedHeads, Feature::kBand, Feature::kKeyLengths, Feature::kSoftcap, Feature::kSinks, Feature::kLse},
    kMaxNarrowHeadDim};

// The general kernels would fill most of a tile with padding, and read a key head once for each of its query heads.
bool has_few_queries(const AttentionCall& call) {
  const int64_t queries = call.query.size(2);
  const int64_t rows = queries * (call.query.size(1) / call.key.size(1));
  return queries <= 16 || (rows <= 64 && call.key.size(2) >= 1024);
}

c10::SymInt widest_head(const AttentionCall& call) { return call.query.sym_size(3).max(call.value.sym_size(3)); }

bool takes(const Family& family, const AttentionCall& call) {
  return (features_of(call) - family.features).empty() && widest_head(call) <= family.widest_head;
}

const Family* general_family(Instructions instructions, const AttentionCall& call) {
  const bool has_hopper = instructions == Instructions::kBest && runs_hopper_kernels(call.query.device());
  const auto* const found = std::ranges::find_if(kGeneralFamilies, [&](const Family& family) {
    return (has_hopper || family.mainloop != Mainloop::kHopper) && takes(family, call);
  });
  return found != kGeneralFamilies.end() ? found : nullptr;
}

}  // namespace

Refusal refuse_families(Instructions instructions, const AttentionCall& call) {
  if (general_family(instructions, call) != nullptr) return std::nullopt;
  if (call.layout.defined()) {
    if (Refusal lack = refuse_features(call, kCompiledFeatures | kFloat32)) return *lack + " beside a block layout";
  }
  const c10::SymInt head_dim = widest_head(call);
  if (head_dim > kMaxHeadDim)
    return c10::str("it takes head sizes up to ", kMaxHeadDim, ", and this one is ", head_dim);
  return c10::str("it needs Hopper's kernels, a 16-bit type and no layout or expressions at head sizes above ",
                  kMaxNarrowHeadDim, ", and this one is ", head_dim);
}

const Family& backward_family(Instructions instructions, const AttentionCall& call, const at::Tensor& output) {
  const Family* general = general_family(instructions, call);
  TORCH_INTERNAL_ASSERT(general != nullptr);
  // Hopper's kernels read such tensors in place, where the others would copy them.
  if (general->mainloop == Mainloop::kHopper && is_channels_first_view(output)) return *general;
  const int64_t keys = call.is_packed() ? call.max_key_length.expect_int() : call.key.size(2);
  const auto head_dim = static_cast<int>(widest_head(call).expect_int());
  return takes(kFewKeys, call) && keys <= cuda::attention::most_few_keys(head_dim) ? kFewKeys : *general;
}

const Family& forward_family(Instructions instructions, const AttentionCall& call, const at::Tensor& output) {
  const Family& family = backward_family(instructions, call, output);
  const bool reads_cache = call.query.size(2) == 1 && call.key_lengths.defined();
  const bool decodes =
      (family.mainloop != Mainloop::kFewKeys || reads_cache) && has_few_queries(call) && takes(kDecode, call);
  return decodes && !is_channels_first_view(output) ? kDecode : family;
}

}  // namespace heddle::backends::flash
