#include <ATen/ops/cat.h>
#include <heddle/autograd/attention/expressions.h>
#include <heddle/autograd/attention/keep_summaries.h>
#include <heddle/backends/attention/flash/flash.h>
#include <heddle/core/expression/program.h>

namespace heddle::autograd {
namespace {

expression::Declaration declaration_of(const Checks& check, const std::string& name, const at::Tensor& tensor,
                                       const at::Tensor& query) {
  check(expression::is_free_name(name),
        "a tensor's name must be a word that expressions do not have already, but one is \"", name, '"');
  check.defined(name, tensor);
  check.same_device(name, tensor, "query", query);
  check(tensor.sym_numel() > 0, name, " must not be empty, but is ", tensor.sym_sizes());
  const auto rank = static_cast<int>(tensor.dim());
  if (tensor.scalar_type() == at::kBool) return {name, expression::Type::kBool, rank};
  if (c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false)) return {name, expression::Type::kInteger, rank};
  check.floats(name, tensor);
  return {name, expression::Type::kReal, rank};
}

at::Tensor end_to_end(const std::vector<at::Tensor>& parts) {
  if (parts.empty()) return {};
  return parts.size() == 1 ? parts[0] : at::cat(parts);
}

std::function<at::Tensor(const AttentionCall&)> keep_finder(const SharedOptions& options,
                                                            const expression::Graph& graph, expression::NodeId keep) {
  if (!options.keep_cache) return backends::flash::summarize_keep;
  std::vector<at::Tensor> read;
  const std::vector<bool> is_needed = graph.needed_for({keep});
  for (expression::NodeId id = 0; id < graph.size(); ++id) {
    if (is_needed[id] && graph[id].op == expression::Op::kLoad)
      read.push_back(options.tensors.at(static_cast<size_t>(graph[id].number)));
  }
  return [cache = *options.keep_cache, text = options.keep.value_or(""), read](const AttentionCall& call) {
    return KeepSummaries::find(cache, call, text, read);
  };
}

}  // namespace

void add_expressions(const Checks& check, const SharedOptions& options, AttentionCall& call) {
  const std::vector<std::string>& names = options.names;
  check(names.size() == options.tensors.size(), "there are ", names.size(), " names for ", options.tensors.size(),
        " tensors");
  if (!options.score && !options.keep) return;
  expression::Source source{options.score, options.keep};
  std::vector<at::Tensor> reals;
  std::vector<at::Tensor> integers;
  for (size_t n = 0; n < names.size(); ++n) {
    const at::Tensor& tensor = options.tensors[n];
    check(std::ranges::count(names, names[n]) == 1, "two tensors have the name ", names[n]);
    source.tensors.push_back(declaration_of(check, names[n], tensor, call.query));
    const bool is_real = tensor.is_floating_point();
    (is_real ? reals : integers).push_back(tensor.to(is_real ? accumulation_type(call.query) : at::kLong).flatten());
    std::ranges::copy(tensor.sym_sizes(), std::back_inserter(call.expressions.table_sizes));
  }
  try {
    const expression::Program program = expression::compile(source);
    if (program.keep) call.find_keep_summary = keep_finder(options, program.graph, *program.keep);
  } catch (const expression::Error& error) {
    check(false, error.what());
  }
  call.tables = end_to_end(reals);
  call.expressions.integer_tables = end_to_end(integers);
  call.expressions.source = source.to_string();
}

void describe_expressions(yaml::Fields& fields, SharedOptions& options) {
  fields.optional("score", options.score);
  fields.optional("keep", options.keep);
  try {
    expression::compile({options.score, options.keep}, /*allows_unknown=*/true);
  } catch (const expression::Error& error) {
    const std::string message = error.what();
    const size_t blank = message.find(' ');
    fields.check(false, message.substr(0, blank), message.substr(blank + 1));
  }
}

}  // namespace heddle::autograd
