// The gated delta rule in ATen, with the letters of docs/kernels.md. All but the scans take every chunk at once.

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/stack.h>
#include <heddle/backends/delta/chunking.h>

namespace heddle::backends {
namespace {

at::Tensor row_dots(const at::Tensor& left, const at::Tensor& right) {
  return (left * right).sum(-1, /*keepdim=*/true);
}

at::Tensor sums_before(const at::Tensor& terms, int64_t axis) {
  return at::constant_pad_nd(terms.movedim(axis, -1), {1, -1}).cumsum(-1).movedim(-1, axis);
}

/// Returns `x - n beta x`, by way of float64.
at::Tensor solved(const at::Tensor& x, const at::Tensor& n, const at::Tensor& beta) {
  const at::Tensor exact = x.to(at::kDouble);
  return (exact - n.matmul(beta * exact)).to(x.scalar_type());
}

/// A call's chunks. Each tensor is [chunks, B, Hv, tokens, ...], and one with a number for each token has one column.
class DeltaChunks {
 public:
  explicit DeltaChunks(const DeltaRule::Call& call)
      : call_(call),
        chunking_(call),
        q_(as_chunks(unit(call.query) * call.query_scale())),
        k_(as_chunks(unit(call.key))),
        beta_(chunking_.split(call.beta.unsqueeze(3))) {
    // Each pair sums its own log-decays. A difference of running sums would lose a weak decay behind a strong one.
    const at::Tensor log_decay = chunking_.split(call.log_decay.unsqueeze(3));
    std::vector<int64_t> square = log_decay.sizes().vec();
    square[4] = square[3];
    decay_ = log_decay.expand(square).tril(-1).cumsum(3).exp().tril();
    read_ = log_decay.cumsum(3).exp();
    write_ = decay_.slice(3, -1).mT();
    total_ = read_.slice(3, -1);

    query_dots_ = q_.matmul(k_.mT());
    p_ = query_dots_ * decay_;
    // With correlated keys, the solve magnifies float32's rounding of their dot products tenfold.
    const at::Tensor exact_keys = k_.to(at::kDouble);
    const at::Tensor exact_dots = exact_keys.matmul(exact_keys.mT());
    const at::Tensor g = (exact_dots * decay_).tril(-1);
    key_dots_ = exact_dots.to(k_.scalar_type());
    n_ = at::linalg_solve_triangular(g * beta_.mT(), g, /*upper=*/false, /*left=*/true, /*unitriangular=*/true);

    const at::Tensor v = as_chunks(call.value);
    std::vector<at::Tensor> errors;
    states_ = chunking_.scan(or_zeros(call.initial_state), /*is_reversed=*/false, [&](int64_t c, const at::Tensor& s) {
      const at::Tensor e = v[c] - (read_[c] * k_[c].matmul(s));
      errors.push_back(solved(e, n_[c], beta_[c]));
      return (total_[c] * s) + k_[c].mT().matmul(write_[c] * beta_[c] * errors.back());
    });
    u_ = at::stack(errors);
  }

  [[nodiscard]] DeltaRule::Outputs outputs() const {
    const at::Tensor o = (read_ * q_.matmul(states_.entering)) + p_.matmul(beta_ * u_);
    return {chunking_.join(o).to(call_.value.scalar_type()), states_.last};
  }

  [[nodiscard]] DeltaRule::Inputs gradients(const DeltaRule::Outputs& incoming) const {
    const at::Tensor d_o = incoming.output.defined() ? as_chunks(incoming.output) : u_.new_zeros(u_.sizes());
    std::vector<at::Tensor> reversed;
    const auto [d_s, d_first] =
        chunking_.scan(or_zeros(incoming.final_state), /*is_reversed=*/true, [&](int64_t c, const at::Tensor& d_after) {
          const at::Tensor d_w = (write_[c] * k_[c].matmul(d_after)) + p_[c].mT().matmul(d_o[c]);
          reversed.push_back(solved(d_w, n_[c].mT(), beta_[c]));
          return (total_[c] * d_after) + q_[c].mT().matmul(read_[c] * d_o[c]) -
                 k_[c].mT().matmul(read_[c] * beta_[c] * reversed.back());
        });
    const at::Tensor d_r = at::stack(reversed).flip(0);
    const at::Tensor d_v = beta_ * d_r;
    const at::Tensor w = beta_ * u_;

    // What reaches Q and K through the states, and through the pairs in a chunk.
    const at::Tensor query_reads = read_ * d_o.matmul(states_.entering.mT());
    const at::Tensor key_reads = -read_ * d_v.matmul(states_.entering.mT());
    const at::Tensor key_writes = write_ * w.matmul(d_s.mT());
    const at::Tensor d_query_dots = d_o.matmul(w.mT()) * decay_;
    const at::Tensor d_key_dots = -(d_v.matmul(w.mT()) * decay_).tril(-1);
    const at::Tensor d_q = query_reads + d_query_dots.matmul(k_);
    const at::Tensor d_k =
        key_reads + key_writes + d_query_dots.mT().matmul(q_) + (d_key_dots + d_key_dots.mT()).matmul(k_);

    // A token's decay lies on every path that starts before it, and ends at it or later.
    const at::Tensor pair_paths = (d_query_dots * query_dots_) + (d_key_dots * key_dots_);
    const at::Tensor ending = sums_before(pair_paths, 4) + row_dots(q_, query_reads) + row_dots(k_, key_reads);
    const at::Tensor passing = total_ * row_dots(states_.entering, d_s).sum(3, /*keepdim=*/true);
    const at::Tensor d_log_decay =
        ending.tril().sum(3).unsqueeze(4) + sums_before(row_dots(k_, key_writes), 3) + passing;

    return {
        gradient_of(call_.query, d_q * call_.query_scale()), gradient_of(call_.key, d_k),
        chunking_.join(d_v).to(call_.value.scalar_type()),   chunking_.join(d_log_decay).squeeze(3),
        chunking_.join(row_dots(d_r, u_)).squeeze(3),        call_.initial_state.defined() ? d_first : at::Tensor()};
  }

 private:
  [[nodiscard]] at::Tensor or_zeros(const at::Tensor& state) const {
    return state.defined() ? state : call_.beta.new_zeros_symint(call_.state_sizes());
  }

  [[nodiscard]] at::Tensor as_chunks(const at::Tensor& heads) const {
    const at::Tensor chunks = chunking_.split(heads.to(accumulation_type(heads)));
    const int64_t value_heads = call_.value.size(1);
    return heads.size(1) == value_heads ? chunks : chunks.repeat_interleave(value_heads / heads.size(1), 2);
  }

  static at::Tensor inverse_norms(const at::Tensor& heads) {
    return (row_dots(heads, heads) + DeltaRule::kNormEpsilon).rsqrt();
  }

  [[nodiscard]] at::Tensor unit(const at::Tensor& heads) const {
    const at::Tensor wide = heads.to(accumulation_type(heads));
    return call_.normalize ? wide * inverse_norms(wide) : wide;
  }

  /// Takes the gradient of a query's or a key's chunks back through the repetition and the normalization.
  [[nodiscard]] at::Tensor gradient_of(const at::Tensor& heads, const at::Tensor& of_chunks) const {
    at::Tensor gradient =
        chunking_.join(of_chunks.unflatten(2, {heads.size(1), of_chunks.size(2) / heads.size(1)}).sum(3));
    if (call_.normalize) {
      const at::Tensor units = unit(heads);
      gradient = (gradient - (units * row_dots(units, gradient))) * inverse_norms(heads.to(units.scalar_type()));
    }
    return gradient.to(heads.scalar_type());
  }

  const DeltaRule::Call& call_;
  Chunking chunking_;
  at::Tensor q_;
  at::Tensor k_;
  at::Tensor beta_;
  at::Tensor decay_;  ///< from a column's token to a row's, and 0 above the diagonal
  at::Tensor read_;   ///< the decay from the chunk's start to a token
  at::Tensor write_;  ///< the decay from a token to the chunk's end
  at::Tensor total_;  ///< the decay over the whole chunk
  at::Tensor query_dots_;
  at::Tensor key_dots_;
  at::Tensor p_;
  at::Tensor n_;  ///< in float64
  at::Tensor u_;
  Chunking::States states_;
};

}  // namespace

DeltaRule::Outputs DeltaRule::compose(const Call& call) { return DeltaChunks(call).outputs(); }

DeltaRule::Inputs DeltaRule::compose_backward(const Call& call, const Outputs& /*outputs*/, const Outputs& incoming,
                                              const Inputs& /*wanted*/) {
  return DeltaChunks(call).gradients(incoming);
}

}  // namespace heddle::backends
