#include <ATen/ops/cat.h>
#include <heddle/autograd/attention/arguments.h>
#include <heddle/autograd/support/boxing.h>
#include <heddle/autograd/support/function.h>
#include <heddle/backends/attention/backend.h>
#include <heddle/backends/attention/ring/sums.h>
#include <heddle/backends/dropout/dropout.h>
#include <heddle/training/distributed/transfer.h>
#include <heddle/training/ring_attention.h>

namespace heddle {
namespace training {

namespace ring = backends::ring;

/// All of a call but its tensors that can have a gradient.
struct RingCall : torch::CustomClassHolder {
  RingCall(Ranks members, ring::Ring shape, AttentionSettings options)
      : ranks(std::move(members)), layout(std::move(shape)), settings(std::move(options)) {}

  /// Calls `visit(turn, keys_and_values)` for each rank's in turn, while the next ones are on their way.
  template <typename Visit>
  void go_round(const AttentionCall& own, Visit visit) const {
    at::Tensor held = at::cat({own.key.transpose(1, 2), own.value.transpose(1, 2)}, 3).contiguous();
    for (int turn = 0; turn < ranks.size(); ++turn) {
      Transfer next =
          turn + 1 < ranks.size() ? Transfer::shift(ranks, 1, held, held.new_empty(held.sizes())) : Transfer();
      visit(turn, held);
      held = next.finish();
    }
  }

  /// Returns a turn's blocks on the rank that is `distance` further round the ring.
  [[nodiscard]] std::vector<ring::Block> blocks(int turn, int distance = 0) const {
    const int rank = (ranks.rank() + distance) % ranks.size();
    return ring::blocks_of(layout, settings, rank, (rank + ranks.size() - turn) % ranks.size());
  }

  Ranks ranks;
  ring::Ring layout;
  AttentionSettings settings;
};

/// The inputs are the query, the key, the value and the sinks.
struct RingPasses {
  static autograd::Tensors forward(autograd::Context& context,
                                   const std::pair<c10::intrusive_ptr<RingCall>, AttentionCall>& given) {
    const AttentionCall& own = given.second;
    ring::OutputSum sum(own);
    given.first->go_round(own, [&](int turn, const at::Tensor& keys_and_values) {
      for (const ring::Block& block : given.first->blocks(turn)) sum.add(block, keys_and_values);
    });
    const AttentionResult result = sum.result();
    autograd::save_activations(context, {own.query, own.key, own.value, own.sinks, result.output, result.row_stats});
    context.saved_data["call"] = c10::IValue::make_capsule(given.first);
    return {result.output};
  }

  // A turn's parts of dK and dV go straight to their keys' owner during the next turn. So they travel in the inputs'
  // type, and are still summed in float32.
  static autograd::Tensors backward(const autograd::Backward& state) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "ring_attention has no second derivative");
    const auto call = c10::static_intrusive_pointer_cast<RingCall>(state.context.saved_data.at("call").toCapsule());
    const autograd::Tensors& saved = state.saved;
    const AttentionCall own{{saved[0], saved[1], saved[2], {}, saved[3]}, call->settings};
    const AttentionResult result{saved[4], saved[5]};
    // The other ranks count on this one's part, even where no loss reads its output.
    const at::Tensor incoming =
        state.incoming[0].defined() ? state.incoming[0] : result.output.new_zeros(result.output.sizes());

    const at::Tensor grad_query = ring::zero_sums(own.query, own.query.size(3));
    const at::Tensor key_sums = ring::zero_sums(own.key, own.key.size(3) + own.value.size(3));
    Transfer transfer;
    std::optional<ring::KeyGradients> arriving;
    const auto receive = [&] {
      if (transfer.finish().defined() && arriving) arriving->add_to(key_sums);
    };
    call->go_round(own, [&](int turn, const at::Tensor& keys_and_values) {
      const ring::KeyGradients parts(own, call->blocks(turn));
      parts.compute(result, incoming, keys_and_values, grad_query);
      if (turn == 0) return parts.add_to(key_sums);
      receive();
      transfer =
          Transfer::shift(call->ranks, -turn, parts.rows(), arriving.emplace(own, call->blocks(turn, turn)).rows());
    });
    const at::ScalarType type = own.query.scalar_type();
    const at::Tensor of_query = grad_query.to(type);
    const at::Tensor of_sinks = state.needed[3] ? ring::differentiate_sinks(own, result, incoming) : at::Tensor();
    receive();
    const auto [of_key, of_value] = ring::key_and_value(own, key_sums.to(type).transpose(1, 2));
    return {of_query, of_key, of_value, of_sinks};
  }
};

namespace {

ring::Ring checked_ring(const autograd::Checks& check, const Ranks& ranks, const AttentionCall& call,
                        const std::vector<int64_t>& lengths) {
  const int64_t rows = call.query.size(2);
  check(rows % 2 == 0 && call.key.size(2) == rows, "query and key must have the same even number of rows, but are ",
        call.query.sizes(), " and ", call.key.sizes());
  check(!call.band.bottom_right || !call.key_lengths.defined(), "bottom_right excludes key_lengths");
  check(!call.expressions.are_given(), "it takes no score or keep expression");
  ring::Ring shape{ranks.size(), rows / 2};
  if (lengths.empty()) return shape;
  check(call.query.size(0) == 1 && !call.key_lengths.defined(),
        "packed sequences need a batch of 1, and no key_lengths");
  shape.starts.push_back(0);
  for (const int64_t length : lengths) {
    check(length >= 0 && length <= (rows * ranks.size()) - shape.starts.back(),
          "lengths must not be negative, nor add up to more than the ranks' ", rows * ranks.size(),
          " tokens, but one is ", length);
    shape.starts.push_back(shape.starts.back() + length);
  }
  return shape;
}

}  // namespace
}  // namespace training

at::Tensor ring_attention(const Ranks& ranks, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const AttentionOptions& options, const std::vector<int64_t>& lengths) {
  const autograd::Checks check("ring_attention");
  const autograd::CheckedCall checked =
      autograd::check_and_cast(check, query, key, value, {}, options.shared(), options.enable_gqa());
  const autograd::NoAutocast no_autocast;
  AttentionCall call = checked.call;
  call.returns_lse = true;
  ranks.require_same_once(
      "ring_attention: the inputs' shapes",
      c10::str(call.query.sizes(), " ", call.key.sizes(), " ", call.value.sizes(), " ", call.query.scalar_type()));
  const backends::Backend& backend = backends::require(check.function(), call);
  check(backend.compose == nullptr, "it needs a backend with a backward pass of its own, but backend is \"",
        backend.name, '"');
  training::ring::Ring shape = training::checked_ring(check, ranks, call, lengths);
  if (call.dropout_p > 0) {
    call.dropout_seed =
        ranks.rank() == 0 ? backends::draw_dropout_seed(call.query.device()) : call.query.new_empty({1}, at::kLong);
    ranks.broadcast(call.dropout_seed);
  }
  const auto rest =
      c10::make_intrusive<training::RingCall>(ranks, std::move(shape), static_cast<const AttentionSettings&>(call));
  return checked.restore(autograd::Function<training::RingPasses>::run({call.query, call.key, call.value, call.sinks},
                                                                       std::pair(rest, call))[0]);
}

SequenceSplit ring_over(const Ranks& ranks, const std::vector<int64_t>& lengths) {
  const auto attend = [ranks, lengths](const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                       const at::Tensor& mask, const SharedOptions& options, const at::Tensor& layout,
                                       int64_t /*block_size*/) {
    TORCH_CHECK_VALUE(!mask.defined() && !layout.defined(),
                      "ring_over: the ring takes no mask and no block layout; split_over does");
    return ring_attention(ranks, query, key, value, AttentionOptions().shared(options).enable_gqa(true), lengths);
  };
  return {ranks.size(), ranks.rank(), attend, /*is_zigzag=*/true,
          lengths.empty() ? at::Tensor() : BatchLayout::packed(lengths, ranks.device()).cu_seqlens};
}

}  // namespace heddle
