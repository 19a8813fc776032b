// Times the memory-bound kernels at the sizes of four models, each beside a device copy that moves as many bytes.

#include <heddle/cuda/gemm/launch.h>
#include <heddle/cuda/loss/launch.h>
#include <heddle/cuda/mlp/launch.h>
#include <heddle/cuda/norm/launch.h>
#include <heddle/cuda/optimizer/launch.h>
#include <heddle/cuda/quantize/nf4.h>
#include <heddle/cuda/rotary/launch.h>
#include <heddle/cuda/runtime/error.h>

#include <algorithm>
#include <array>
#include <functional>
#include <iostream>
#include <map>
#include <string>
#include <vector>

namespace heddle::cuda {
namespace {

constexpr int kTokens = 16384;
constexpr int kLength = 2048;
constexpr ElementType kComputeType = ElementType::kBFloat16;

struct Model {
  const char* name;
  int width;
  int mlp_width;
  int classes;
  int heads;
  int key_heads;
  int head_dim;
  bool is_gpt2;  ///< LayerNorm, GELU and biases, in place of RMSNorm, SwiGLU and rotary positions
  bool has_qk_norm;
};

constexpr std::array kModels{Model{"GPT-2 124M", 768, 3072, 50257, 12, 12, 64, true, false},
                             Model{"SmolLM2 135M", 576, 1536, 49152, 9, 3, 64, false, false},
                             Model{"Qwen3 0.6B", 1024, 3072, 151936, 16, 8, 128, false, true},
                             Model{"Llama 1B", 2048, 8192, 128256, 32, 8, 64, false, false}};

/// Hands out a GPU's memory, and times kernels on it.
class Bench {
 public:
  Bench() {
    check(cudaMalloc(reinterpret_cast<void**>(&memory_), kBytes + kCacheBytes), "cudaMalloc");
    for (cudaEvent_t& event : events_) check(cudaEventCreate(&event), "cudaEventCreate");
  }

  /// Each byte is `fill`. The default makes small numbers in every float type.
  template <typename T>
  T* array(int64_t count, int fill = 0x3C) {
    char* const start = memory_ + used_;
    used_ += (count * static_cast<int64_t>(sizeof(T)) + 511) / 512 * 512;
    check(cudaMemset(start, fill, count * sizeof(T)), "cudaMemset");
    return reinterpret_cast<T*>(start);
  }

  /// Records the kernel's share of a copy's speed, given the `bytes` that it must read and write.
  void time(const std::string& kernel, const Model& model, int64_t bytes, const std::function<void()>& launch) {
    const float own = milliseconds(launch);
    const float copy = milliseconds([&] {
      check(cudaMemcpyAsync(memory_ + (kBytes / 2), memory_, bytes / 2, cudaMemcpyDeviceToDevice), "cudaMemcpyAsync");
    });
    if (!cells_.contains(kernel)) order_.push_back(kernel);
    cells_[kernel][model.name] = std::to_string(static_cast<int>(own * 1000)) + " µs, " +
                                 std::to_string(static_cast<int>(100 * copy / own)) + "%";
  }

  void free_all() { used_ = 0; }

  void print() {
    std::cout << "| Kernel |";
    for (const Model& model : kModels) std::cout << ' ' << model.name << " |";
    std::cout << "\n|---|--:|--:|--:|--:|\n";
    for (const std::string& kernel : order_) {
      std::cout << "| " << kernel << " |";
      for (const Model& model : kModels) std::cout << ' ' << cells_[kernel][model.name] << " |";
      std::cout << '\n';
    }
  }

 private:
  static constexpr int64_t kBytes = uint64_t{6} << 30U;  // The arrays take the first half.
  static constexpr int64_t kCacheBytes = 256 << 20;

  /// Returns what `launch` adds to the time of filling the cache with other data. So it starts from a cold cache, and
  /// the writes that it leaves there count too.
  float milliseconds(const std::function<void()>& launch) {
    return with_flush(launch) - with_flush([] {});
  }

  float with_flush(const std::function<void()>& launch) {
    const auto flush = [&] { check(cudaMemsetAsync(memory_ + kBytes, 0, kCacheBytes), "cudaMemsetAsync"); };
    std::array<float, 21> times{};
    for (float& time : times) {
      flush();
      check(cudaEventRecord(events_[0]), "cudaEventRecord");
      launch();
      flush();
      check(cudaEventRecord(events_[1]), "cudaEventRecord");
      check(cudaEventSynchronize(events_[1]), "a kernel");
      check(cudaEventElapsedTime(&time, events_[0], events_[1]), "cudaEventElapsedTime");
    }
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

  char* memory_ = nullptr;
  int64_t used_ = 0;
  std::array<cudaEvent_t, 2> events_{};
  std::vector<std::string> order_;
  std::map<std::string, std::map<std::string, std::string>> cells_;
};

void time_norm(Bench& bench, const Model& model) {
  const int64_t size = int64_t{kTokens} * model.width;
  const norm::Problem problem{.rows = kTokens,
                              .width = model.width,
                              .rounded_type = kComputeType,
                              .subtracts_mean = model.is_gpt2,
                              .input = bench.array<float>(size),
                              .weight = bench.array<float>(model.width),
                              .stats = bench.array<norm::RowStats>(kTokens)};
  norm::ForwardParams forward{problem};
  forward.update = bench.array<uint16_t>(size);
  forward.bias = model.is_gpt2 ? problem.weight : nullptr;
  forward.epsilon = 1e-5F;
  forward.sum = bench.array<float>(size);
  forward.rounded_output = bench.array<uint16_t>(size);
  bench.time("residual and norm", model, 12 * size, [&] { norm::forward(forward, nullptr); });

  norm::BackwardParams backward{
      problem, nullptr, forward.update, forward.sum, bench.array<float>(size), forward.rounded_output};
  const int64_t parts = int64_t{norm::backward_blocks(problem)} * model.width;
  backward.weight_sums = bench.array<float>(parts);
  backward.bias_sums = model.is_gpt2 ? bench.array<float>(parts) : nullptr;
  bench.time("residual and norm, backward", model, 16 * size, [&] { norm::backward(backward, nullptr); });
}

void time_activation(Bench& bench, const Model& model) {
  const int64_t size = int64_t{kTokens} * model.mlp_width;
  const int64_t hidden = model.is_gpt2 ? size : 2 * size;
  mlp::Params params{kComputeType,
                     model.is_gpt2 ? mlp::Function::kGeluTanh : mlp::Function::kSilu,
                     !model.is_gpt2,
                     kTokens,
                     model.mlp_width,
                     bench.array<uint16_t>(hidden),
                     bench.array<uint16_t>(size)};
  bench.time("activation", model, 2 * (hidden + size), [&] { mlp::activate(params, nullptr); });
  params.grad_output = params.output;
  params.grad_input = bench.array<uint16_t>(hidden);
  if (model.is_gpt2) {  // GPT-2's MLP saves its activation, and has a bias.
    params.output = nullptr;
    params.partial_sums = bench.array<float>(hidden / mlp::kSummedRows);
  }
  bench.time("activation, backward", model, (4 * hidden) + ((model.is_gpt2 ? 2 : 4) * size),
             [&] { mlp::activate(params, nullptr); });
  if (!model.is_gpt2) return;
  const int64_t packed = int64_t{3} * model.width;
  const gemm::RowSum sum{kComputeType, ElementType::kFloat32, kTokens,
                         packed,       params.input,          bench.array<float>(packed)};
  auto* const scratch = bench.array<float>(gemm::scratch_floats(sum));
  bench.time("the QKV bias's gradient", model, 2 * packed * kTokens, [&] { gemm::sum_rows(sum, scratch, nullptr); });
}

/// The queries lie in the QKV projection's output.
void time_rotary(Bench& bench, const Model& model) {
  if (model.is_gpt2) return;
  const auto view = [&](void* data, int batch, int heads, int columns, int64_t row_stride) {
    return HeadsView{
        data,       batch, heads, kLength, columns, batch > 1 ? kLength * row_stride : 0, heads > 1 ? columns : 0,
        row_stride, 1};
  };
  const auto queries = [&](int all_heads) {
    const int64_t row = int64_t{all_heads} * model.head_dim;
    return view(bench.array<uint16_t>(kTokens * row), kTokens / kLength, model.heads, model.head_dim, row);
  };
  const int pairs = model.head_dim / 2;
  const auto table = [&] { return view(bench.array<float>(int64_t{kLength} * pairs), 1, 1, pairs, pairs); };
  const HeadsView packed = queries(model.heads + (2 * model.key_heads));
  const rotary::Params forward{kComputeType,
                               packed,
                               model.has_qk_norm ? queries(model.heads) : packed,
                               model.has_qk_norm ? bench.array<float>(model.head_dim) : nullptr,
                               0,
                               1e-6F,
                               table(),
                               table()};
  const int64_t bytes = int64_t{2} * kTokens * model.heads * model.head_dim;
  bench.time("QK-norm and rotation", model, 2 * bytes, [&] { rotary::forward(forward, nullptr); });
  const rotary::BackwardParams backward{forward, forward.output,
                                        bench.array<float>(int64_t{rotary::backward_blocks(packed)} * model.head_dim)};
  bench.time("QK-norm and rotation, backward", model, (model.has_qk_norm ? 3 : 2) * bytes,
             [&] { rotary::backward(backward, nullptr); });
}

void time_loss(Bench& bench, const Model& model) {
  constexpr int64_t kRows = kTokens / 4;
  const int columns = (model.classes + 63) / 64 * 64;
  const loss::Params params{.type = kComputeType,
                            .rows = kRows,
                            .columns = columns,
                            .classes = model.classes,
                            .logits = bench.array<uint16_t>(kRows * columns),
                            .targets = bench.array<int64_t>(kRows, 0),
                            .ignore_index = -1,
                            .losses = bench.array<float>(kRows),
                            .differentiates = true};
  bench.time("cross-entropy and its gradient", model, 4 * kRows * columns,
             [&] { loss::cross_entropy(params, nullptr); });
}

void time_optimizer(Bench& bench, const Model& model) {
  constexpr int64_t kEntries = 100'000'000;  // Each model has more.
  const int64_t size = int64_t{model.width} * model.mlp_width;
  const int64_t matrices = kEntries / size;
  std::vector<optimizer::Parameter> parameters(matrices);
  for (optimizer::Parameter& parameter : parameters) {
    parameter = {size, bench.array<float>(size), bench.array<float>(size), bench.array<float>(size),
                 bench.array<float>(size)};
  }
  auto* const sums = bench.array<float>(optimizer::count_blocks(parameters));
  bench.time("the gradients' norm", model, 4 * size * matrices,
             [&] { optimizer::sum_squares(parameters, 1, sums, nullptr); });
  bench.time("AdamW", model, 28 * size * matrices, [&] { optimizer::update(parameters, {.epsilon = 1e-8F}, nullptr); });
}

void time_nf4(Bench& bench, const Model& model) {
  const int64_t count = int64_t{model.width} * model.mlp_width * (model.is_gpt2 ? 1 : 2);  // the MLP's first matrix
  const int64_t groups = count / nf4::kGroupSize;
  const nf4::Matrix matrix{kComputeType, count, bench.array<uint16_t>(count),
                           bench.array<uint32_t>(count / nf4::kWeightsPerWord), bench.array<nf4::Maxima>(groups)};
  const int64_t bytes = (2 * count) + (count / 2) + (groups * static_cast<int64_t>(sizeof(nf4::Maxima)));
  bench.time("NF4, encoding", model, bytes, [&] { nf4::encode(matrix, nullptr); });
  bench.time("NF4, decoding", model, bytes, [&] { nf4::decode(matrix, nullptr); });
}

}  // namespace
}  // namespace heddle::cuda

int main() try {
  namespace cuda = heddle::cuda;
  cuda::Bench bench;
  for (const auto time : {cuda::time_norm, cuda::time_activation, cuda::time_rotary, cuda::time_loss,
                          cuda::time_optimizer, cuda::time_nf4}) {
    for (const cuda::Model& model : cuda::kModels) {
      time(bench, model);
      bench.free_all();
    }
  }
  bench.print();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
