#include <c10/util/Type.h>
#include <heddle/backends/attention/flash/expression_kernels.h>
#include <heddle/cuda/attention/expressions/params.h>

namespace heddle::backends::flash {

#ifdef HEDDLE_WITH_NVRTC
constexpr bool kWithNvrtc = true;
#else
constexpr bool kWithNvrtc = false;
#endif

bool needs_compiled_kernels(const AttentionCall& call) {
  return call.expressions.are_given() || (call.layout.defined() && (call.softcap != 0 || call.alibi_slopes.defined()));
}

Refusal refuse_expressions(const AttentionCall& call) {
  // The compiler gets a copy of each node for each of a lane's 64 scores.
  constexpr int kMaxNodes = 64;
  constexpr int kMaxNumbers = cuda::attention::Expressions::kMaxNumbers;
  if (!needs_compiled_kernels(call)) return std::nullopt;
  std::string lack = "the build found no nvrtc.h";
  if constexpr (kWithNvrtc) lack = nvrtc::lack();
  if (!lack.empty()) return "it takes no expressions, and no soft cap or ALiBi with a layout, since " + lack;
  const auto source = expression::Source::from_string(call.expressions.source);
  if (const int nodes = expression::compile(source).graph.size(); nodes > kMaxNodes) {
    return c10::str("it takes expressions of up to ", kMaxNodes, " distinct terms, and these have ", nodes);
  }
  if (const int numbers = first_numbers(source).back(); numbers > kMaxNumbers) {
    return c10::str("it takes up to ", kMaxNumbers, " tensors and axes of them together, and here are ", numbers);
  }
  for (const at::Tensor& tables : {call.tables, call.expressions.integer_tables}) {
    if (tables.defined() && tables.sym_numel() > INT32_MAX) return "it takes tensors of fewer than 2^31 entries in all";
  }
  return std::nullopt;
}

ExpressionKernels::ExpressionKernels(const Specialization& specialization, int capability)
    : source_(expression::Source::from_string(specialization.source)),
      code_(generate_code(specialization)),
      capability_(capability) {
  const auto [graph, score, keep] = expression::compile(source_);
  if (!keep) return;
  const std::vector<bool> is_read = graph.needed_for({*keep});
  for (expression::NodeId id = 0; id < graph.size(); ++id) {
    keep_reads_batch_ = keep_reads_batch_ || (is_read[id] && graph[id].op == expression::Op::kBatch);
    keep_reads_head_ = keep_reads_head_ || (is_read[id] && graph[id].op == expression::Op::kHead);
  }
}

ExpressionKernels& ExpressionKernels::of(const Specialization& specialization, int capability) {
  static std::mutex mutex;
  static std::map<std::pair<Specialization, int>, ExpressionKernels> all;
  const std::scoped_lock lock(mutex);
  return all.try_emplace({specialization, capability}, specialization, capability).first->second;
}

nvrtc::Request ExpressionKernels::request_for(const cuda::attention::KernelName& name) const {
  const std::string kernel =
      c10::str("heddle::cuda::attention::", name.function, '<', c10::demangle(name.argument->name()), '>');
  return {.code = c10::str(
              "#include <heddle/cuda/attention/expressions/gathered.cuh>\n", "#include <heddle/cuda/attention/",
              name.header, ">\n",
              "template <typename First, typename... Others> First first_parameter(void (*)(First, Others...));\n",
              "static_assert(sizeof(first_parameter(", kernel, ")) == ", name.first_parameter_bytes, ");\n"),
          .kernel = kernel,
          .replaced_header = "heddle/cuda/attention/expressions/generated.cuh",
          .replacement = code_,
          .capability = capability_};
}

void* ExpressionKernels::find(const cuda::attention::KernelName& name) {
  const std::scoped_lock lock(mutex_);
  void*& kernel = loaded_[{name.function, *name.argument}];
  if constexpr (kWithNvrtc) {
    if (kernel == nullptr) {
      const nvrtc::Request request = request_for(name);
      kernel = nvrtc::load(nvrtc::cached(nvrtc::fingerprint(request), [&] { return nvrtc::compile(request); }));
    }
  }
  return kernel;
}

}  // namespace heddle::backends::flash
