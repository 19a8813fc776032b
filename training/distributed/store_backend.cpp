#include <heddle/training/distributed/mailbox.h>
#include <heddle/training/distributed/process_groups.h>

namespace heddle::training {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

std::string_view bytes_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous(), "a collective call needs a contiguous CPU tensor here");
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

void fill(const at::Tensor& tensor, const std::string& bytes) {
  TORCH_CHECK(bytes.size() == bytes_of(tensor).size(), "the ranks' collective calls differ: ", bytes.size(),
              " bytes came for a tensor of ", tensor.nbytes());
  std::ranges::copy(bytes, static_cast<char*>(tensor.mutable_data_ptr()));
}

Work finished(const std::vector<at::Tensor>& results) {
  const auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  future->markCompleted(results);
  return c10d::Work::create_from_future(future);
}

class StoreBackend : public c10d::Backend {
 public:
  StoreBackend(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size)
      : Backend(rank, size), mailbox_(store, "heddle/tensors", rank, size) {}

  Work allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    TORCH_CHECK(options.reduceOp == c10d::ReduceOp::SUM, "CPU tensors can only be summed");
    for (const at::Tensor& tensor : tensors) {
      fill(tensor, mailbox_.reduce(bytes_of(tensor), [&](const std::vector<std::string>& all) {
        const at::Tensor sum = at::zeros_like(tensor);
        for (const std::string& bytes : all) {
          fill(tensor, bytes);
          sum.add_(tensor);
        }
        return std::string(bytes_of(sum));
      }));
    }
    return finished(tensors);
  }

  Work broadcast(std::vector<at::Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    const auto root = static_cast<int>(options.rootRank);
    for (const at::Tensor& tensor : tensors) {
      for (int to = 0; to < size_ && rank_ == root; ++to) mailbox_.send(to, bytes_of(tensor));
      fill(tensor, mailbox_.receive(root));
    }
    return finished(tensors);
  }

  Work alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_sizes,
                     std::vector<int64_t>& input_sizes, const c10d::AllToAllOptions& /*options*/) override {
    const auto parts = [&](const at::Tensor& all, const std::vector<int64_t>& sizes) {
      return sizes.empty() ? all.unflatten(0, {size_, -1}).unbind() : all.split_with_sizes(sizes);
    };
    exchange(parts(input, input_sizes), parts(output, output_sizes));
    return finished({output});
  }

  Work allgather(std::vector<std::vector<at::Tensor>>& outputs, std::vector<at::Tensor>& inputs,
                 const c10d::AllgatherOptions& /*options*/) override {
    exchange(std::vector(size_, inputs.at(0)), outputs.at(0));
    return finished(outputs[0]);
  }

  Work reduce_scatter(std::vector<at::Tensor>& outputs, std::vector<std::vector<at::Tensor>>& inputs,
                      const c10d::ReduceScatterOptions& options) override {
    TORCH_CHECK(options.reduceOp == c10d::ReduceOp::SUM, "CPU tensors can only be summed");
    const at::Tensor parts = at::stack(inputs.at(0));
    exchange(inputs[0], parts.unbind());
    at::sum_out(outputs.at(0), parts, 0);
    return finished(outputs);
  }

 private:
  void exchange(const std::vector<at::Tensor>& sent, const std::vector<at::Tensor>& received) {
    for (int to = 0; to < size_; ++to) mailbox_.send(to, bytes_of(sent.at(to)));
    for (int from = 0; from < size_; ++from) fill(received.at(from), mailbox_.receive(from));
  }

  Mailbox mailbox_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> store_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size) {
  return c10::make_intrusive<StoreBackend>(store, rank, size);
}

}  // namespace heddle::training
