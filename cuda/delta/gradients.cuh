#pragma once

// The kernel that finds the gradients of Q, K and the gates from what the scans have left. Chunks no longer depend on
// each other, so a persistent block takes one chunk of one key head at a time, and sums dQ and dK over the group's
// value heads in registers.
//
// A warp has a strip of 16 tokens and half of the key channels. The warps of the first half also take the pairs of a
// query and a key, and those of the second half the pairs of two keys.

#include <heddle/cuda/delta/gradient_stream.cuh>
#include <heddle/cuda/delta/products.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::delta {

inline constexpr int kHalfChannels = kKeyChannels / 2;
inline constexpr int kGradientWarps = 2 * kChunk / kFragmentRows;
inline constexpr int kGradientThreads = kGradientWarps * kWarpSize;

using ByChannel = Fragment<kHalfChannels>;

/// The warps' parts of the sums that a log-decay's gradient is made of. It gathers every path that the decay lies on.
struct DecayTerms {
  float reads[2][kChunk];                     ///< paths that end at a token
  float pair_writes[kGradientWarps][kChunk];  ///< paths that start at a token, and end in the chunk
  float state_writes[2][kChunk];              ///< paths that start at a token, and leave the chunk
  float passing[kGradientWarps];              ///< paths that pass through the whole chunk
};

template <typename Gpu>
struct GradientStorage {
  Gpu::template Ring<GradientStage<Gpu>, Gpu::kGradientStages, kGradientThreads> ring;
  Gpu::template Tile<kChunk> grad_pairs[2];  ///< the gradients of Q Kᵀ and of K Kᵀ
  Gpu::template Stores<kGradientWarps> stores;
  DecayTerms decay_terms;
  float2 projections[2][kChunk];  ///< each half's part of q · dQ and k · dK
};

/// A warp's part of one value head's products, summed over the value channels.
struct ValueSums {
  ByChannel query_reads;   ///< dO Sᵀ
  ByChannel key_reads;     ///< dV Sᵀ
  ByChannel key_writes;    ///< U dSᵀ
  Fragment<kChunk> pairs;  ///< dO Uᵀ or dV Uᵀ
  float passing;           ///< S · dS
};

template <typename Gpu>
class GradientWarp {
 public:
  using T = Gpu::Element;

  HEDDLE_DEVICE GradientWarp(const BackwardParams& params, GradientStorage<Gpu>& shared)
      : params_(params), shared_(shared) {
    // No pair lies right of a strip's diagonal block.
    for (int column = row_ + 16; column < kChunk; column += 16) Gpu::write(shared_.grad_pairs[half_], row_, column, {});
  }

  HEDDLE_DEVICE void add_slice(ValueSums& sums, const SliceStage<Gpu>& stage) const {
    constexpr int kLength = Gpu::kSliceChannels;
    const auto& [state, grad_state, errors] = stage.saved;
    Gpu::template start_adding<kLength>(sums.query_reads, rows_in(stage.grad_outputs), columns_in(state, channel()));
    Gpu::template start_adding<kLength>(sums.key_reads, rows_in(stage.grad_values), columns_in(state, channel()));
    Gpu::template start_adding<kLength>(sums.key_writes, columns_in(errors), columns_in(grad_state, channel()));
    Gpu::template start_adding<kLength>(sums.pairs, rows_in(half_ == 0 ? stage.grad_outputs : stage.grad_values),
                                        columns_in(errors));
    sums.passing += dot_part(state, grad_state);
    Gpu::template wait_for_products<0>(sums.query_reads, sums.key_reads, sums.key_writes, sums.pairs);
  }

  /// Adds a head's terms to dQ and dK, and writes the gradients of its gates.
  HEDDLE_DEVICE void finish_head(ValueSums& sums, const TokenStage<Gpu>& stage, const Place& at) {
    const float passing = sum_over_lanes(sums.passing, kWarpSize);
    if (Lane().index == 0) shared_.decay_terms.passing[warp_] = passing * stage.scan.decay;
    float reads[2] = {};
    write_pair_gradients(sums.pairs, stage, at);
    add_state_terms(sums, stage, reads);
    add_pair_paths(stage, reads);
    write_row_sums(reads, shared_.decay_terms.reads[half_]);
    Gpu::wait_for_tiles();  // The pairs' gradients and the decay's terms are written.
    start_pair_terms(stage);
    if (warp_ == 1) write_decay_gradient(at);
    finish_grad_values(stage, at);
    Gpu::template wait_for_products<0>(grad_queries_, grad_keys_);
  }

  /// Takes dQ and dK back through the normalization, stores them, and starts anew.
  HEDDLE_DEVICE void finish_group(const TokenStage<Gpu>& stage, const Place& at) {
    const Lane lane;
    const ByChannel queries = own_part(stage.queries);
    const ByChannel keys = own_part(stage.keys);
    float query_dots[2] = {};
    float key_dots[2] = {};
    add_row_dots(queries, grad_queries_, query_dots);
    add_row_dots(keys, grad_keys_, key_dots);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 dots = {sum_over_lanes(query_dots[half], 4), sum_over_lanes(key_dots[half], 4)};
      if (lane.index % 4 == 0) shared_.projections[half_][row_ + lane.row(half)] = dots;
    }
    __syncthreads();  // Both halves' dot products are written.
    if (params_.normalizes) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int token = row_ + lane.row(half);
        const float2 first = shared_.projections[0][token];
        const float2 second = shared_.projections[1][token];
        query_dots[half] = -(first.x + second.x) * stage.pair.query[token] * stage.pair.query[token];
        key_dots[half] = -(first.y + second.y) * stage.pair.key[token] * stage.pair.key[token];
      }
      add_scaled_rows(grad_queries_, queries, query_dots);
      add_scaled_rows(grad_keys_, keys, key_dots);
    }
    shared_.stores.store(grad_queries_, at.chunk.rows<T>(params_.gradients.query, at.key_head).from(row_, channel()));
    shared_.stores.store(grad_keys_, at.chunk.rows<T>(params_.gradients.key, at.key_head).from(row_, channel()));
    grad_queries_ = {};
    grad_keys_ = {};
  }

 private:
  [[nodiscard]] HEDDLE_DEVICE int channel() const { return half_ * kHalfChannels; }

  [[nodiscard]] HEDDLE_DEVICE ByChannel own_part(const Gpu::template Tile<kKeyChannels>& tile) const {
    return read_fragment<T, kHalfChannels>(rows_in(tile, row_, channel()));
  }

  /// Returns the thread's part of the dot product of two tiles.
  template <typename AnyTile>
  HEDDLE_DEVICE static float dot_part(const AnyTile& left, const AnyTile& right) {
    const int thread = sm80::fresh_thread_index();
    float sum = 0;
#pragma unroll
    for (int first = 0; first < sizeof(AnyTile) / 16; first += kGradientThreads) {
      const auto a = load_vector<uint32_t, 4>(reinterpret_cast<const uint32_t*>(&left) + (4 * (first + thread)));
      const auto b = load_vector<uint32_t, 4>(reinterpret_cast<const uint32_t*>(&right) + (4 * (first + thread)));
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const float2 x = unpack_pair<T>(a.values[word]);
        const float2 y = unpack_pair<T>(b.values[word]);
        sum = fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
      }
    }
    return sum;
  }

  HEDDLE_DEVICE static void add_row_dots(const ByChannel& left, ByChannel& right, float (&dots)[2]) {
    right.for_each([&](float value, int group, int half, int odd) { dots[half] += value * left.at(group, half, odd); });
  }

  HEDDLE_DEVICE static void add_scaled_rows(ByChannel& sum, const ByChannel& term, const float (&factors)[2]) {
    sum.for_each(
        [&](float& value, int group, int half, int odd) { value += factors[half] * term.at(group, half, odd); });
  }

  /// Sums the lanes' parts of each of the strip's rows.
  HEDDLE_DEVICE void write_row_sums(const float (&parts)[2], float* sums) const {
    const Lane lane;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_over_lanes(parts[half], 4);
      if (lane.index % 4 == 0) sums[row_ + lane.row(half)] = sum;
    }
  }

  /// Adds what comes through the states before and after the chunk.
  HEDDLE_DEVICE void add_state_terms(ValueSums& sums, const TokenStage<Gpu>& stage, float (&reads)[2]) {
    const ScanFactors& factors = stage.scan;
    float writes[2] = {};
    const auto add = [&](ByChannel& gradients, ByChannel& term, const auto& tile, float (&paths)[2], auto factor_of) {
      const Lane lane;
      const float row_factors[2] = {factor_of(row_ + lane.row(0)), factor_of(row_ + lane.row(1))};
      float dots[2] = {};
      add_row_dots(own_part(tile), term, dots);
      add_scaled_rows(gradients, term, row_factors);
      paths[0] += row_factors[0] * dots[0];
      paths[1] += row_factors[1] * dots[1];
    };
    add(grad_queries_, sums.query_reads, stage.queries, reads, [&](int token) { return factors.query_read[token]; });
    add(grad_keys_, sums.key_reads, stage.keys, reads,
        [&](int token) { return -unstored_part(factors.beta[token]) * factors.key_read[token]; });
    add(grad_keys_, sums.key_writes, stage.keys, writes,
        [&](int token) { return factors.beta[token] * factors.key_write[token]; });
    write_row_sums(writes, shared_.decay_terms.state_writes[half_]);
  }

  /// What the stored row lacks to be dV.
  HEDDLE_DEVICE static float unstored_part(float beta) { return stored_multiple(beta) == beta ? 1 : beta; }

  /// Turns the pairs into the gradient of Q Kᵀ or K Kᵀ. Beta's gradient, dR · U, is on the diagonal of the second.
  HEDDLE_DEVICE void write_pair_gradients(Fragment<kChunk>& pairs, const TokenStage<Gpu>& stage,
                                          const Place& at) const {
    const Lane lane;
    const int rows[2] = {row_ + lane.row(0), row_ + lane.row(1)};
    const auto row_factor = [&](int token) {
      return half_ == 0 ? params_.scale * stage.pair.query[token]
                        : -unstored_part(stage.scan.beta[token]) * stage.pair.key[token];
    };
    const float row_factors[2] = {row_factor(rows[0]), row_factor(rows[1])};
    const float row_decays[2] = {stage.pair.log2_decay[rows[0]], stage.pair.log2_decay[rows[1]]};
    pairs.template for_each_part<16>([&](Fragment<16> part, int block) {
      const int column = block * 16;
      if (column > row_) return;
      if (column == row_ && half_ == 1) write_beta_gradient(part, stage, at);
      const ByColumn<16> decays(stage.pair.log2_decay + column);
      const ByColumn<16> betas(stage.scan.beta + column);
      const ByColumn<16> keys(stage.pair.key + column);
      part.for_each([&](float& value, int group, int half, int odd) {
        const float weight =
            fast_exp2(row_decays[half] - decays.at(group, odd)) * (betas.at(group, odd) * keys.at(group, odd));
        // A query sees its own token's key, and a key does not.
        value = rows[half] - column - lane.column(group, odd) >= half_ ? value * row_factors[half] * weight : 0;
      });
      Gpu::write(shared_.grad_pairs[half_], row_, column, pack<T>(part));
    });
  }

  /// The path from one token to a later one weighs their dot product times its gradient.
  HEDDLE_DEVICE void add_pair_paths(const TokenStage<Gpu>& stage, float (&reads)[2]) const {
    const Lane lane;
    Fragment<kChunk> dots;
    Gpu::template start_product<kKeyChannels>(dots, rows_in(half_ == 0 ? stage.queries : stage.keys),
                                              rows_in(stage.keys));
    __syncwarp();  // The strip's gradients are written.
    const Fragment<kChunk> gradients = read_fragment<T, kChunk>(rows_in(shared_.grad_pairs[half_], row_));
    Gpu::template wait_for_products<0>(dots);
    dots.template for_each_part<16>([&](Fragment<16> part, int block) {
      float writes[2][2] = {};
      part.for_each([&](float dot, int group, int half, int odd) {
        const bool is_own = (16 * block) + lane.column(group, odd) == row_ + lane.row(half);
        const float path = is_own ? 0 : dot * gradients.at((2 * block) + group, half, odd);
        reads[half] += path;
        writes[group][odd] += path;
      });
      write_column_sums(writes, shared_.decay_terms.pair_writes[warp_] + (16 * block));
    });
  }

  /// Sums 16 columns over the strip's rows. Each exchange halves the columns that a lane still has.
  HEDDLE_DEVICE static void write_column_sums(const float (&parts)[2][2], float* sums) {
    const Lane lane;
    const auto exchange = [&](float first, float second, int distance) {
      const bool takes_second = (lane.index & distance) != 0;
      return (takes_second ? second : first) + __shfl_xor_sync(kAllLanes, takes_second ? first : second, distance);
    };
    float sum = exchange(exchange(parts[0][0], parts[1][0], 16), exchange(parts[0][1], parts[1][1], 16), 8);
    sum += __shfl_xor_sync(kAllLanes, sum, 4);
    if ((lane.index & 4) == 0) sums[lane.column(lane.index / 16, lane.index / 8 % 2)] = sum;
  }

  HEDDLE_DEVICE void write_beta_gradient(const Fragment<16>& diagonal_block, const TokenStage<Gpu>& stage,
                                         const Place& at) const {
    for_each_on_diagonal(diagonal_block, [&](float dot, int row) {
      const int token = row_ + row;
      if (token >= at.chunk.count) return;
      *params_.gradients.beta.row<float>(at.chunk.batch, at.head, at.chunk.first + token) =
          __fdividef(dot, stored_multiple(stage.scan.beta[token]));
    });
  }

  /// A pair's gradient goes to both of its tokens.
  HEDDLE_DEVICE void start_pair_terms(const TokenStage<Gpu>& stage) {
    const auto& [of_queries, of_keys] = shared_.grad_pairs;
    Gpu::template start_adding<kChunk>(grad_queries_, rows_in(of_queries), columns_in(stage.keys, channel()));
    Gpu::template start_adding<kChunk>(grad_keys_, columns_in(of_queries), columns_in(stage.queries, channel()));
    Gpu::template start_adding<kChunk>(grad_keys_, rows_in(of_keys), columns_in(stage.keys, channel()));
    Gpu::template start_adding<kChunk>(grad_keys_, columns_in(of_keys), columns_in(stage.keys, channel()));
  }

  /// A token's decay lies on the paths that start before the token, and end at it or later. The paths of a token to
  /// itself are in none of the terms, so a strong decay's small gradient is no difference of large sums.
  HEDDLE_DEVICE void write_decay_gradient(const Place& at) const {
    const DecayTerms& terms = shared_.decay_terms;
    const int first = 2 * Lane().index;
    float ending[2];
    float leaving[2];
    float passing = 0;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int token = first + odd;
      ending[odd] = terms.reads[0][token] + terms.reads[1][token];
      leaving[odd] = terms.state_writes[0][token] + terms.state_writes[1][token];
#pragma unroll
      for (const auto& part : terms.pair_writes) ending[odd] -= part[token];
    }
#pragma unroll
    for (const float part : terms.passing) passing += part;
    const float common =
        passing + sum_of_lower_lanes(leaving[0] + leaving[1]) + sum_of_higher_lanes(ending[0] + ending[1]) + ending[1];
    const sm80::Rows<float> target = at.chunk.rows<float>(params_.gradients.log_decay, at.head);
    if (first < target.count) target.corner[first * target.stride] = common + ending[0];
    if (first + 1 < target.count) target.corner[(first + 1) * target.stride] = common + leaving[0];
  }

  /// Multiplies the rows of dV that `stored_multiple` has left as dR.
  HEDDLE_DEVICE void finish_grad_values(const TokenStage<Gpu>& stage, const Place& at) const {
    constexpr int kThreadsPerToken = kGradientThreads / kChunk;
    const int thread = sm80::fresh_thread_index();
    const int token = thread / kThreadsPerToken;
    const float factor = unstored_part(stage.scan.beta[token]);
    if (factor == 1 || token >= at.chunk.count) return;
    T* const row = params_.gradients.value.row<T>(at.chunk.batch, at.head, at.chunk.first + token);
#pragma unroll 1
    for (int column = thread % kThreadsPerToken * 8; column < params_.gradients.value.columns;
         column += kThreadsPerToken * 8) {
      Vector<float, 8> values = load_floats<T, 8>(row, column);
      for (float& value : values.values) value *= factor;
      store_floats<T>(row, column, values);
    }
  }

  const BackwardParams& params_;
  GradientStorage<Gpu>& shared_;
  const int warp_ = warp_index();
  const int half_ = warp_ / 4;
  const int row_ = warp_ % 4 * kFragmentRows;  ///< the strip's first token
  ByChannel grad_queries_ = {};
  ByChannel grad_keys_ = {};
};

template <typename Gpu>
__global__ void __launch_bounds__(kGradientThreads, 1)
    gradient_kernel(const __grid_constant__ BackwardParams params,
                    const __grid_constant__ BackwardSources<Gpu> sources) {
  auto& shared = Gpu::template shared_storage<GradientStorage<Gpu>>();
  GradientLoader<Gpu> load(params, sources);
  if (load.is_done()) return;
  shared.ring.start(load);
  GradientWarp<Gpu> warp(params, shared);
  for (uint32_t item = 0;;) {
    ValueSums sums{};
#pragma unroll 1
    for (int channel = 0; channel < params.inputs.value.columns; channel += Gpu::kSliceChannels) {
      warp.add_slice(sums, shared.ring.take(item++, load).slice);
    }
    const GradientStage<Gpu>& stage = shared.ring.take(item++, load);
    warp.finish_head(sums, stage.tokens, stage.place);
    if (stage.place.ends_group) warp.finish_group(stage.tokens, stage.place);
    if (stage.place.ends_block) return;
  }
}

template <typename Gpu>
void find_gradients(const BackwardParams& params, const BackwardSources<Gpu>& sources, cudaStream_t stream) {
  const int groups = slots_of(params) * params.inputs.key.heads;
  const Grid grid{
      .blocks = smaller(groups, sm_count()), .threads = kGradientThreads, .shared_bytes = sizeof(GradientStorage<Gpu>)};
  launch("the delta rule's gradient kernel", gradient_kernel<Gpu>, grid, stream, params, sources);
}

}  // namespace heddle::cuda::delta
