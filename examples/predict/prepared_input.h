#pragma once

#include <heddle/examples/finetune/run/preparation.h>
#include <heddle/examples/finetune/tasks/data_source.h>
#include <heddle/examples/predict/temporary_folder.h>
#include <heddle/examples/predict/trained_model.h>

namespace heddle::predict {

/// Python tokenizes or decodes the input into a folder, which goes when this object does.
class PreparedInput {
 public:
  PreparedInput(const TrainedModel& trained, nlohmann::json request) {
    request.update({{"task", trained.task()},
                    {"model", trained.tokenizer_folder(folder_.path()).string()},
                    {"output", folder_.path()}});
    if (finetune::has_tokenizer_files(trained.tuned_weights())) request["adapter"] = trained.tuned_weights().string();
    finetune::run_preparation({{"predict", request}});
  }

  [[nodiscard]] finetune::DataSource data() const { return finetune::DataSource(folder_.path()); }

 private:
  TemporaryFolder folder_;
};

}  // namespace heddle::predict
