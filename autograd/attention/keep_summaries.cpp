#include <heddle/autograd/attention/keep_summaries.h>
#include <heddle/autograd/attention/prepass.h>
#include <heddle/backends/attention/flash/flash.h>

namespace heddle {

KeepCache::KeepCache() : summaries_(std::make_shared<autograd::KeepSummaries>()) {}

size_t KeepCache::size() const { return summaries_->size(); }

namespace autograd {
namespace {

// A graph must run the prepass itself, since its tensors may have other values at each replay.
std::string describe(const AttentionCall& call, const std::string& keep) {
  const at::Tensor& query = call.query;
  return c10::str(keep, query.device(), ' ', backends::capture_id(query.device()), query.sizes().slice(0, 3),
                  c10::IntArrayRef({call.key.size(2), call.max_query_length.expect_int(),
                                    call.max_key_length.expect_int(), call.band.left, call.band.right}),
                  call.band.bottom_right);
}

}  // namespace

at::Tensor KeepSummaries::find(const KeepCache& cache, const AttentionCall& call, const std::string& keep,
                               std::vector<at::Tensor> tensors) {
  tensors.insert(tensors.end(), {call.key_lengths, call.query_starts, call.key_starts});
  std::vector<int64_t> versions(tensors.size());
  std::ranges::transform(tensors, versions.begin(),
                         [](const at::Tensor& tensor) { return tensor.defined() ? version_of(tensor) : 0; });
  const std::string description = describe(call, keep);

  const std::scoped_lock lock(cache.summaries_->mutex_);
  std::vector<Entry>& entries = cache.summaries_->entries_;
  const auto found = std::ranges::find(entries, description, &Entry::description);
  if (found != entries.end()) {
    if (found->versions == versions && std::ranges::equal(found->tensors, tensors, &at::Tensor::is_same)) {
      found->origin.share_with_current_stream({found->summary});
      return found->summary;
    }
    entries.erase(found);
  }
  at::Tensor summary = backends::flash::summarize_keep(call);
  entries.push_back(
      {description, std::move(tensors), std::move(versions), summary, backends::StreamOrigin(summary.device())});
  return summary;
}

size_t KeepSummaries::size() const {
  const std::scoped_lock lock(mutex_);
  return entries_.size();
}

}  // namespace autograd
}  // namespace heddle
