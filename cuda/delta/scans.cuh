#pragma once

// A scan carries the state, or its gradient, through a sequence's chunks. Value channels do not depend on each
// other, so a warp takes 16 of them, and holds every matrix transposed, with those channels as its rows. Each product's
// result is then the next one's left operand, and stays in registers. The right operands are the chunk's Q, K and
// Record, which a block's four warps share.

#include <heddle/cuda/delta/chunks.cuh>
#include <heddle/cuda/delta/products.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::delta {

inline constexpr int kScanWarps = kScanChannels / kFragmentRows;
inline constexpr int kScanThreads = kScanWarps * kWarpSize;

using State = Fragment<kKeyChannels>;
using ByToken = Fragment<kChunk>;
using TokenFactors = ByColumn<kChunk>;

template <typename Gpu>
struct ScanStage {
  Gpu::template Tile<kKeyChannels> queries;
  Gpu::template Tile<kKeyChannels> keys;
  Gpu::template Tile<kScanChannels> values;  ///< V or dO
  BlockedTile<typename Gpu::Element, kChunk, kChunk> pairs;
  ScanFactors factors;
};

/// Two such blocks fit on a Hopper SM, and one on a consumer card's.
template <typename Gpu>
struct ScanStorage {
  Gpu::template Ring<ScanStage<Gpu>, /*kStages=*/2, kScanThreads> ring;
  Gpu::template Stores<kScanWarps> stores;
};

/// What a scan reads and writes. Those that it does not need are null.
template <typename Gpu>
struct ScanTensors {
  const Gpu::Source* query;
  const Gpu::Source* key;
  const Gpu::Source* values;
  const float* first_state;
  float* last_state;
};

/// A block's walk through one sequence, for 64 channels of one value head.
template <typename Gpu>
class Scan {
 public:
  using T = Gpu::Element;

  HEDDLE_DEVICE Scan(const Params& params, int number)
      : params_(params),
        state_index_(number / scans_per_head(params)),
        head_(state_index_ % params.inputs.value.heads),
        first_channel_(number % scans_per_head(params) * kScanChannels),
        sequence_(sequence_at(params, state_index_ / params.inputs.value.heads)) {}

  /// Calls `step(state, stage, chunk)` for each chunk.
  template <bool kIsReversed, typename Step>
  HEDDLE_DEVICE void run(const ScanTensors<Gpu>& tensors, Step step) const {
    const int chunks = sequence_.chunks();
    const int key_head = head_ / heads_per_key(params_);
    const auto chunk_at = [&](int count) { return sequence_.chunk(kIsReversed ? chunks - 1 - count : count); };
    auto load = [&, count = 0](ScanStage<Gpu>& stage, auto& copies) mutable {
      if (count == chunks) return;
      const Span chunk = chunk_at(count++);
      const Record<T>& record = record_of<T>(params_, chunk.slot, head_);
      copies.load(stage.keys, *tensors.key, chunk, key_head);
      if (tensors.query != nullptr) copies.load(stage.queries, *tensors.query, chunk, key_head);
      copies.load(stage.values, *tensors.values, chunk, head_, first_channel_);
      copies.load(stage.pairs, record.pairs);
      copies.load(stage.factors, record.scan);
    };
    shared_.ring.start(load);
    State state{};
    if (tensors.first_state != nullptr)
      for_each_entry(state, [&](float& value, int64_t at) { value = tensors.first_state[at]; });
    for (int count = 0; count < chunks; ++count) step(state, shared_.ring.take(count, load), chunk_at(count));
    if (tensors.last_state != nullptr)
      for_each_entry(state, [&](float value, int64_t at) { tensors.last_state[at] = value; });
  }

  /// Returns the warp's channels of a stage's values.
  [[nodiscard]] HEDDLE_DEVICE ByToken read_values(const ScanStage<Gpu>& stage) const {
    return read_fragment<T, kChunk>(columns_in(stage.values, column_));
  }

  HEDDLE_DEVICE void store(const ByToken& results, const HeadsView& tensor, const Span& chunk) const {
    shared_.stores.store_transposed(results, chunk.rows<T>(tensor, head_).from(0, channel()));
  }

  /// Saves the warp's rows of one of a Slice's members.
  template <typename Member, int kColumns>
  HEDDLE_DEVICE void save(const BackwardParams& params, const Span& chunk, Member member,
                          const PackedFragment<kColumns>& rows) const {
    (slice_of<T, Gpu::kSliceChannels>(params, chunk.slot, head_, channel()).*member)
        .write(channel() % Gpu::kSliceChannels, rows);
  }

 private:
  /// The warp's first value channel.
  [[nodiscard]] HEDDLE_DEVICE int channel() const { return first_channel_ + column_; }

  /// Calls `visit(value, index)` for the lane's entries of a [sequences, Hv, Dk, Dv] tensor.
  template <typename Visit>
  HEDDLE_DEVICE void for_each_entry(State& state, Visit visit) const {
    const Lane lane;
    const int rows = params_.inputs.key.columns;
    const int columns = params_.inputs.value.columns;
    const int64_t first = (((int64_t{state_index_} * rows) + lane.column(0, 0)) * columns) + channel() + lane.row(0);
    state.for_each([&](float& value, int group, int half, int odd) {
      if (8 * group < rows && channel() + (8 * half) < columns)
        visit(value, first + (((8 * group) + odd) * columns) + (8 * half));
    });
  }

  const Params& params_;
  const int state_index_;  ///< of the sequence and the head
  const int head_;
  const int first_channel_;  ///< of the block
  const Span sequence_;
  const int column_ = warp_index() * kFragmentRows;
  ScanStorage<Gpu>& shared_ = Gpu::template shared_storage<ScanStorage<Gpu>>();
};

/// Returns U, what each token's value differs by from the state's answer to its key: E = V - K S, and U = E - N beta E.
template <typename Gpu>
HEDDLE_DEVICE ByToken find_errors(ByToken errors, const ByToken& answers, const ScanStage<Gpu>& stage) {
  using T = Gpu::Element;
  const TokenFactors key_read(stage.factors.key_read);
  errors.for_each([&](float& error, int group, int half, int odd) {
    error -= key_read.at(group, odd) * answers.at(group, half, odd);
  });
  multiply_add_triangle<T, kEarlier>(errors, pack<T>(times(errors, TokenFactors(stage.factors.beta), -1)),
                                     columns_in(stage.pairs));
  return errors;
}

template <typename Gpu>
struct ForwardSources {
  Gpu::Source query;
  Gpu::Source key;
  Gpu::Source value;
};

template <typename Gpu>
__global__ void __launch_bounds__(kScanThreads, 2)
    output_scan_kernel(const __grid_constant__ ForwardParams params,
                       const __grid_constant__ ForwardSources<Gpu> sources) {
  using T = Gpu::Element;
  const Scan<Gpu> scan(params, block_index());
  const ScanTensors<Gpu> tensors{&sources.query, &sources.key, &sources.value, params.initial_state,
                                 params.final_state};
  scan.template run</*kIsReversed=*/false>(tensors, [&](State& state, const ScanStage<Gpu>& stage, const Span& chunk) {
    // Keys and queries read the state before the chunk.
    auto before = pack<T>(state);
    ByToken answers;
    ByToken outputs;
    Gpu::start_product(answers, before, rows_in(stage.keys));
    Gpu::start_product(outputs, before, rows_in(stage.queries));
    const ByToken values = scan.read_values(stage);
    Gpu::template wait_for_products<1>(answers);

    // The tokens write W = beta U, so S = decay S + Kᵀ W.
    const ByToken written = times(find_errors(values, answers, stage), TokenFactors(stage.factors.beta));
    auto written_to_state = pack<T>(times(written, TokenFactors(stage.factors.key_write)));
    Gpu::template wait_for_products<0>(outputs);
    state.scale(stage.factors.decay);
    Gpu::start_adding(state, written_to_state, columns_in(stage.keys));

    // O = Q S + P W
    outputs = times(outputs, TokenFactors(stage.factors.query_read));
    multiply_add_triangle<T, kOwnAndEarlier>(outputs, pack<T>(written), rows_in(stage.pairs));
    scan.store(outputs, params.output, chunk);
    Gpu::template wait_for_products<0>(state);
  });
}

/// Repeats forward's scan without its outputs, and saves S and U.
template <typename Gpu>
HEDDLE_DEVICE void scan_states(const BackwardParams& params, const BackwardSources<Gpu>& sources,
                               const Scan<Gpu>& scan) {
  using T = Gpu::Element;
  using Saved = Slice<T, Gpu::kSliceChannels>;
  const ScanTensors<Gpu> tensors{nullptr, &sources.key, &sources.value, params.initial_state, nullptr};
  scan.template run</*kIsReversed=*/false>(tensors, [&](State& state, const ScanStage<Gpu>& stage, const Span& chunk) {
    auto before = pack<T>(state);
    scan.save(params, chunk, &Saved::state, before);
    ByToken answers;
    Gpu::start_product(answers, before, rows_in(stage.keys));
    const ByToken values = scan.read_values(stage);
    Gpu::template wait_for_products<0>(answers);

    const ByToken errors = find_errors(values, answers, stage);
    auto written =
        pack<T>(times(times(errors, TokenFactors(stage.factors.beta)), TokenFactors(stage.factors.key_write)));
    state.scale(stage.factors.decay);
    Gpu::start_adding(state, written, columns_in(stage.keys));
    scan.save(params, chunk, &Saved::errors, pack<T>(errors));
    Gpu::template wait_for_products<0>(state);
  });
}

/// Carries dS from the last chunk to the first, saves it, and writes dV.
template <typename Gpu>
HEDDLE_DEVICE void scan_gradients(const BackwardParams& params, const BackwardSources<Gpu>& sources,
                                  const Scan<Gpu>& scan) {
  using T = Gpu::Element;
  const ScanTensors<Gpu> tensors{&sources.query, &sources.key, &sources.grad_output, params.grad_final_state,
                                 params.grad_initial_state};
  scan.template run</*kIsReversed=*/true>(tensors, [&](State& grad_state, const ScanStage<Gpu>& stage,
                                                       const Span& chunk) {
    auto after = pack<T>(grad_state);
    scan.save(params, chunk, &Slice<T, Gpu::kSliceChannels>::grad_state, after);
    ByToken gradients;
    Gpu::start_product(gradients, after, rows_in(stage.keys));

    // dS = decay dS + Qᵀ dO, so far.
    const ByToken grad_outputs = scan.read_values(stage);
    auto read_by_queries = pack<T>(times(grad_outputs, TokenFactors(stage.factors.query_read)));
    grad_state.scale(stage.factors.decay);
    Gpu::template wait_for_products<0>(gradients);
    Gpu::start_adding(grad_state, read_by_queries, columns_in(stage.queries));

    // dW = K dS + Pᵀ dO, and dR = dW - Nᵀ beta dW.
    const TokenFactors beta(stage.factors.beta);
    gradients = times(gradients, TokenFactors(stage.factors.key_write));
    multiply_add_triangle<T, kOwnAndLater>(gradients, pack<T>(grad_outputs), columns_in(stage.pairs));
    multiply_add_triangle<T, kLater>(gradients, pack<T>(times(gradients, beta, -1)), rows_in(stage.pairs));

    // dV = beta dR, and dS loses Kᵀ dV.
    auto read_by_keys = pack<T>(times(times(gradients, beta, -1), TokenFactors(stage.factors.key_read)));
    Gpu::template wait_for_products<0>(grad_state);
    Gpu::start_adding(grad_state, read_by_keys, columns_in(stage.keys));
    gradients.for_each([&](float& value, int group, int, int odd) { value *= stored_multiple(beta.at(group, odd)); });
    scan.store(gradients, params.gradients.value, chunk);
    Gpu::template wait_for_products<0>(grad_state);
  });
}

/// Neither scan needs the other's results, so they share a launch, which lets a few long sequences fill the GPU.
template <typename Gpu>
__global__ void __launch_bounds__(kScanThreads, 2)
    backward_scans_kernel(const __grid_constant__ BackwardParams params,
                          const __grid_constant__ BackwardSources<Gpu> sources) {
  const int scans = static_cast<int>(gridDim.x / 2);
  const Scan<Gpu> scan(params, block_index() % scans);
  block_index() < scans ? scan_gradients(params, sources, scan) : scan_states(params, sources, scan);
}

/// Scans take no programmatic dependent launch, which would crowd few blocks on the SMs that are free first.
template <typename Gpu>
Grid scan_grid(const Params& params, int directions) {
  return {.blocks = int64_t{directions} * params.sequences * params.inputs.value.heads * scans_per_head(params),
          .threads = kScanThreads,
          .shared_bytes = sizeof(ScanStorage<Gpu>)};
}

template <typename Gpu>
void scan_outputs(const ForwardParams& params, cudaStream_t stream) {
  const Tensors& inputs = params.inputs;
  const ForwardSources<Gpu> sources{Gpu::source_of(inputs.query), Gpu::source_of(inputs.key),
                                    Gpu::source_of(inputs.value)};
  launch("the delta rule's forward scan", output_scan_kernel<Gpu>, scan_grid<Gpu>(params, 1), stream, params, sources);
}

template <typename Gpu>
void scan_both_ways(const BackwardParams& params, const BackwardSources<Gpu>& sources, cudaStream_t stream) {
  launch("the delta rule's backward scans", backward_scans_kernel<Gpu>, scan_grid<Gpu>(params, 2), stream, params,
         sources);
}

}  // namespace heddle::cuda::delta
