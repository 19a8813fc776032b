// The kernel that writes each chunk's Record. A block takes one chunk of one key head, multiplies its queries and keys
// once, and then solves the triangular system of each value head in the group. Each warp has a strip of 16 tokens.

#include <heddle/cuda/delta/chunks.cuh>
#include <heddle/cuda/delta/products.cuh>
#include <heddle/cuda/ptx/sm80/mma.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::delta {
namespace {

constexpr int kStrips = kChunk / kFragmentRows;
constexpr int kThreads = kStrips * kWarpSize;
/// A lower log-decay also gives 0 in float32, and would only cost the running sum its digits.
constexpr float kLeastLogDecay = -88;

template <typename T>
struct PrepareStorage {
  union {
    struct {
      sm80::Tile<T, kChunk, kKeyChannels> queries;
      sm80::Tile<T, kChunk, kKeyChannels> keys;
    } tiles;
    /// The transpose of -G beta. Each block on its diagonal is replaced by the inverse of I minus that block.
    sm80::Tile<float, kChunk, kChunk> system;
  };
  PairFactors factors;
  float beta[kChunk];
};

/// The gates of a lane's two neighbouring tokens. Past a chunk's end nothing decays, and nothing is written.
struct Gates {
  float log_decay[2] = {};
  float beta[2] = {};

  HEDDLE_DEVICE void load(const Tensors& inputs, const Span& chunk, int head) {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int token = (2 * Lane().index) + odd;
      if (token >= chunk.count) continue;
      log_decay[odd] = *inputs.log_decay.row<float>(chunk.batch, head, chunk.first + token);
      beta[odd] = *inputs.beta.row<float>(chunk.batch, head, chunk.first + token);
    }
  }
};

template <typename T>
class Preparer {
 public:
  /// The first strip has the most to solve, so blocks give it to different warps, which run on different schedulers.
  HEDDLE_DEVICE Preparer(const Params& params, const Span& chunk)
      : params_(params), chunk_(chunk), row_((warp_index() + block_index()) % kStrips * kFragmentRows) {}

  HEDDLE_DEVICE void run(int key_head) {
    const int first_head = key_head * heads_per_key(params_);
    const int end_head = first_head + heads_per_key(params_);
    const bool has_gates = row_ == kChunk - kFragmentRows;
    Gates gates;
    shared_.tiles.queries.template load<kThreads>(chunk_.rows<T>(params_.inputs.query, key_head));
    shared_.tiles.keys.template load<kThreads>(chunk_.rows<T>(params_.inputs.key, key_head));
    if (has_gates) gates.load(params_.inputs, chunk_, first_head);
    if (has_gates) share_gates(gates);
    sm80::wait_for_loads();
    multiply_tokens();

    for (int head = first_head; head < end_head; ++head) {
      const bool has_next = has_gates && head + 1 < end_head;
      if (has_next) gates.load(params_.inputs, chunk_, head + 1);
      __syncthreads();  // The norms and the gates are written, and the tiles or the last system are no longer read.
      Record<T>& record = record_of<T>(params_, chunk_.slot, head);
      write_factors(record);
      Fragment<16> strip[kStrips];
      Fragment<16> diagonal_of_p;
      weigh_pairs(strip, diagonal_of_p);
      invert_diagonal_block();
      __syncthreads();  // The system is whole, and the gates are no longer read.
      solve(strip);
      write_pairs(strip, diagonal_of_p, record);
      if (has_next) share_gates(gates);
    }
  }

 private:
  /// A strip's blocks start at the diagonal and wrap around, so that registers have the diagonal at a fixed place.
  [[nodiscard]] HEDDLE_DEVICE int column_of(int block) const { return (row_ + (16 * block)) % kChunk; }
  [[nodiscard]] HEDDLE_DEVICE bool is_left(int block) const { return row_ + (16 * block) >= kChunk; }

  /// Finds the strip's Q Kᵀ up to the diagonal block and its K Kᵀ from there on, and its tokens' norms.
  HEDDLE_DEVICE void multiply_tokens() {
    const auto& [queries, keys] = shared_.tiles;
    const int lane = Lane().index;
    Fragment<16> query_squares{};
#pragma unroll
    for (int k = 0; k < kKeyChannels; k += 16) {
      const Operand query = left_operand(rows_in(queries, row_), k, lane);
      const Operand key = left_operand(rows_in(keys, row_), k, lane);
      sm80::mma<T>(query_squares.values, query, as_right(query));
      sm80::mma<T>(diagonal_query_dots_.values, query, as_right(key));
      sm80::mma<T>(dots_[0].values, key, as_right(key));
#pragma unroll
      for (int block = 1; block < kStrips; ++block) {
        const Operand others = rows_in(keys, column_of(block)).template load<kRight>(0, k, lane);
        is_left(block) ? sm80::mma<T>(dots_[block].values, query, others)
                       : sm80::mma<T>(dots_[block].values, key, others);
      }
    }
    write_norms(query_squares, shared_.factors.query);
    write_norms(dots_[0], shared_.factors.key);
  }

  HEDDLE_DEVICE static Operand as_right(const Operand& left) {
    return {left.words[0], left.words[2], left.words[1], left.words[3]};
  }

  /// The squares of the strip's lengths are on the diagonal of `dots`.
  HEDDLE_DEVICE void write_norms(const Fragment<16>& dots, float* inverse_norms) const {
    for_each_on_diagonal(dots, [&](float square, int row) {
      inverse_norms[row_ + row] = params_.normalizes ? rsqrtf(square + params_.norm_epsilon) : 1;
    });
  }

  /// The warp with the least to solve sums the log-decays for all.
  HEDDLE_DEVICE void share_gates(const Gates& gates) {
    const auto in_base_2 = [](float log_decay) {
      return kLog2E * (log_decay < kLeastLogDecay ? kLeastLogDecay : log_decay);
    };
    const float first = in_base_2(gates.log_decay[0]);
    const float both = first + in_base_2(gates.log_decay[1]);
    const float before = sum_of_lower_lanes(both);
    store_pair(&shared_.factors.log2_decay[2 * Lane().index], before + first, before + both);
    store_pair(&shared_.beta[2 * Lane().index], gates.beta[0], gates.beta[1]);
  }

  HEDDLE_DEVICE void write_factors(Record<T>& record) const {
    const PairFactors& factors = shared_.factors;
    const int thread = sm80::fresh_thread_index();
    const int token = thread % kChunk;
    const float sum = factors.log2_decay[token];
    const float total = factors.log2_decay[kChunk - 1];
    if (thread < kChunk) {
      record.pair.log2_decay[token] = sum;
      record.pair.query[token] = factors.query[token];
      record.pair.key[token] = factors.key[token];
      record.scan.beta[token] = shared_.beta[token];
      // The scans copy the struct in vectors of 16 bytes, so the padding after `decay` is written too.
      if (token == 0) *reinterpret_cast<float4*>(&record.scan.decay) = {fast_exp2(total), 0, 0, 0};
    } else {
      record.scan.query_read[token] = fast_exp2(sum) * factors.query[token] * params_.scale;
      record.scan.key_read[token] = fast_exp2(sum) * factors.key[token];
      record.scan.key_write[token] = fast_exp2(total - sum) * factors.key[token];
    }
  }

  /// Gives the strip P left of its diagonal block, and the transpose of G from there on, which also enters the system.
  HEDDLE_DEVICE void weigh_pairs(Fragment<16> (&strip)[kStrips], Fragment<16>& diagonal_of_p) {
    const Lane lane;
    const PairFactors& factors = shared_.factors;
    const int rows[2] = {row_ + lane.row(0), row_ + lane.row(1)};
    const float row_decays[2] = {factors.log2_decay[rows[0]], factors.log2_decay[rows[1]]};
    const float queries[2] = {params_.scale * factors.query[rows[0]], params_.scale * factors.query[rows[1]]};
    const float keys[2] = {factors.key[rows[0]], factors.key[rows[1]]};
    const float minus_betas[2] = {-shared_.beta[rows[0]], -shared_.beta[rows[1]]};
#pragma unroll
    for (int block = 0; block < kStrips; ++block) {
      const int column = column_of(block);
      const ByColumn<16> column_decays(factors.log2_decay + column);
      const ByColumn<16> column_keys(factors.key + column);
      strip[block].for_each([&](float& value, int group, int half, int odd) {
        const bool is_p = block == 0 ? lane.column(group, odd) <= lane.row(half) : is_left(block);
        const float gap = row_decays[half] - column_decays.at(group, odd);
        const float weight =
            fast_exp2(is_p ? gap : -gap) * (is_p ? queries[half] : keys[half]) * column_keys.at(group, odd);
        if (block == 0) diagonal_of_p.at(group, half, odd) = weight * diagonal_query_dots_.at(group, half, odd);
        value = block == 0 && is_p ? 0 : weight * dots_[block].at(group, half, odd);
      });
      if (is_left(block)) continue;
      for_each_pair<16>([&](int group, int half) {
        store_pair(shared_.system.at(rows[half], column + lane.column(group, 0)),
                   minus_betas[half] * strip[block].at(group, half, 0),
                   minus_betas[half] * strip[block].at(group, half, 1));
      });
    }
  }

  /// Each of 16 lanes finds a row of the inverse by substitution. A Neumann series would blow up on correlated keys.
  HEDDLE_DEVICE void invert_diagonal_block() {
    const int own = Lane().index % 16;
    float inverse[16];
#pragma unroll
    for (int column = 0; column < 16; ++column) inverse[column] = column == own ? 1 : 0;
    __syncwarp();  // The warp's block is written.
#pragma unroll
    for (int row = 0; row < 15; ++row) {
#pragma unroll
      for (int first = (row + 1) / 4 * 4; first < 16; first += 4) {
        const Vector<float, 4> terms = load_vector<float, 4>(shared_.system.at(row_ + row, row_ + first));
#pragma unroll
        for (int column = larger(first, row + 1); column < first + 4; ++column) {
          inverse[column] += inverse[row] * terms.values[column - first];
        }
      }
    }
    __syncwarp();  // The block is no longer read.
    if (Lane().index >= 16) return;
#pragma unroll
    for (int first = 0; first < 16; first += 4) {
      *reinterpret_cast<float4*>(shared_.system.at(row_ + own, row_ + first)) = {
          inverse[first], inverse[first + 1], inverse[first + 2], inverse[first + 3]};
    }
  }

  /// Turns the strip's G into N by block substitution, from left to right, in 3xTF32.
  HEDDLE_DEVICE void solve(Fragment<16> (&strip)[kStrips]) const {
    const auto add_product = [&](Fragment<16> sum, const Fragment<16>& left, int row_block, int column_block) {
      Fragment<16> sums[1] = {sum};
      sm80::WarpGemm<float>().accumulate_nn(
          sums, {left}, shared_.system.template rows_from<16>(row_ + (16 * row_block)), row_ + (16 * column_block));
      return sums[0];
    };
#pragma unroll
    for (int block = 0; block < kStrips; ++block) {
      if (is_left(block)) return;
      strip[block] = add_product({}, strip[block], block, block);
#pragma unroll
      for (int later = block + 1; later < kStrips; ++later) {
        if (!is_left(later)) strip[later] = add_product(strip[later], strip[block], block, later);
      }
    }
  }

  HEDDLE_DEVICE void write_pairs(Fragment<16> (&strip)[kStrips], const Fragment<16>& diagonal_of_p,
                                 Record<T>& record) const {
    const Lane lane;
    strip[0].for_each([&](float& value, int group, int half, int odd) {
      if (lane.column(group, odd) <= lane.row(half)) value = diagonal_of_p.at(group, half, odd);
    });
#pragma unroll
    for (int block = 0; block < kStrips; ++block) record.pairs.write(row_, pack<T>(strip[block]), column_of(block));
  }

  const Params& params_;
  const Span chunk_;
  const int row_;  ///< the strip's first token
  PrepareStorage<T>& shared_ = sm80::shared_storage<PrepareStorage<T>>();
  Fragment<16> dots_[kStrips] = {};
  Fragment<16> diagonal_query_dots_ = {};
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 4) prepare_kernel(const __grid_constant__ Params params) {
  const int key_heads = params.inputs.key.heads;
  const Span chunk = chunk_in(params, block_index() / key_heads);
  if (chunk.count > 0) Preparer<T>(params, chunk).run(block_index() % key_heads);
}

}  // namespace

void prepare_records(const Params& params, cudaStream_t stream) {
  with_16_bit_type(params.type, [&]<typename T>() {
    const Grid grid{.blocks = int64_t{slots_of(params)} * params.inputs.key.heads,
                    .threads = kThreads,
                    .shared_bytes = sizeof(PrepareStorage<T>)};
    launch("the delta rule's first kernel", prepare_kernel<T>, grid, stream, params);
  });
}

}  // namespace heddle::cuda::delta
