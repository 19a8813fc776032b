#pragma once

// The fused kernels with a call's `score` and `keep` compiled into them.

#include <heddle/backends/attention/backend.h>
#include <heddle/backends/attention/flash/expression_code.h>
#include <heddle/backends/runtime/nvrtc.h>
#include <heddle/cuda/attention/expressions/kernels.h>

#include <mutex>
#include <typeindex>

namespace heddle::backends::flash {

/// Whether a call takes kernels that are compiled at run time: for its expressions, or for a layout together with the
/// soft cap or ALiBi.
bool needs_compiled_kernels(const AttentionCall& call);

/// Says why such kernels cannot take a call that needs them. It reads sizes as symbols.
Refusal refuse_expressions(const AttentionCall& call);

class ExpressionKernels : public cuda::attention::CompiledKernels {
 public:
  ExpressionKernels(const Specialization& specialization, int capability);

  /// Returns the one that all threads share, which lives until the process ends.
  static ExpressionKernels& of(const Specialization& specialization, int capability);

  void* find(const cuda::attention::KernelName& name) override;
  [[nodiscard]] nvrtc::Request request_for(const cuda::attention::KernelName& name) const;

  [[nodiscard]] const expression::Source& source() const { return source_; }
  [[nodiscard]] bool keep_reads_batch() const { return keep_reads_batch_; }
  [[nodiscard]] bool keep_reads_head() const { return keep_reads_head_; }

 private:
  expression::Source source_;
  std::string code_;
  int capability_;
  bool keep_reads_batch_ = false;
  bool keep_reads_head_ = false;
  std::mutex mutex_;
  std::map<std::pair<std::string_view, std::type_index>, void*> loaded_;
};

}  // namespace heddle::backends::flash
