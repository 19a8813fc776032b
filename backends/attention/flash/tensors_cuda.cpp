#include <heddle/backends/attention/flash/tensors_cuda.h>
#include <heddle/backends/attention/geometry.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/core/attention/heads.h>
#include <heddle/cuda/attention/launch.h>

namespace heddle::backends::flash {
namespace {

// Eight values are a fragment's group of columns, and at least 16 bytes.
constexpr int64_t kAlignment = 8;

int64_t padded(int64_t size) { return std::max(cuda::ceil_div(size, kAlignment) * kAlignment, kAlignment); }

}  // namespace

Arrangement::Arrangement(Mainloop mainloop, const AttentionCall& call, const at::Tensor& output)
    : channels_first_(mainloop == Mainloop::kHopper && is_channels_first_view(output) && call.query.size(3) > 0 &&
                      output.size(3) > 0 && !call.is_packed() && !call.key_lengths.defined() &&
                      !call.layout.defined() && !call.expressions.are_given()) {}

bool Arrangement::holds(const at::Tensor& tensor) const {
  const at::Tensor rows = channels_first_ ? tensor.mT() : tensor;
  return rows.size(3) == padded(rows.size(3)) && has_aligned_rows(rows, kAlignment);
}

at::Tensor Arrangement::empty(const at::Tensor& like) const {
  const at::IntArrayRef sizes = like.sizes();
  if (!channels_first_) return like.new_empty({sizes[0], sizes[1], sizes[2], padded(sizes[3])});
  return like.new_empty({sizes[0], sizes[1], sizes[3], padded(sizes[2])}).narrow(3, 0, sizes[2]).mT();
}

at::Tensor Arrangement::readable(const at::Tensor& tensor) const {
  if (holds(tensor)) return tensor;
  at::Tensor copy = empty(tensor);
  if (copy.size(3) != tensor.size(3)) copy.zero_();
  copy.narrow(3, 0, tensor.size(3)).copy_(tensor);
  return copy;
}

Target::Target(const AttentionCall& call, Tokens tokens, Arrangement arrangement, at::Tensor destination,
               const at::Tensor& like, int splits)
    : destination_(std::move(destination)), tokens_(tokens), splits_(splits) {
  if (splits > 1) {
    written_ = like.new_empty({splits * like.size(0), like.size(1), like.size(2), padded(like.size(3))}, at::kFloat);
  } else {
    written_ = destination_.defined() && arrangement.holds(destination_) ? destination_ : arrangement.empty(like);
  }
  if (!call.is_packed()) return;
  packing_ = geometry_of(call);
  // The kernels leave the rows that no sequence owns as they were, and `finish` clears only the first part's.
  if (splits > 1) written_.zero_();
}

cuda::HeadsView Target::view() const { return heads_view(written_); }

void Target::finish() const {
  if (!destination_.defined()) return;
  if (packing_.is_packed()) {
    cuda::attention::clear_gaps(view(), static_cast<int>(written_.element_size()), packing_, tokens_ == Tokens::kKeys,
                                LaunchScope(written_).stream());
  }
  if (destination_.is_same(written_)) return;
  if (splits_ == 1) {
    destination_.copy_(written_.narrow(3, 0, destination_.size(3)));
  } else if (destination_.numel() > 0) {
    cuda::attention::reduce_splits(view(), heads_view(destination_), element_type(destination_),
                                   LaunchScope(destination_).stream());
  }
}

}  // namespace heddle::backends::flash
