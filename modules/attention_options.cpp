#include <heddle/modules/attention_options.h>

namespace heddle::modules {

double dropout_from_keep_prob(const char* type, double keep_prob) {
  TORCH_CHECK_VALUE(keep_prob > 0 && keep_prob <= 1, type, ": keep_prob must be in (0, 1], but is ", keep_prob);
  return 1 - keep_prob;
}

}  // namespace heddle::modules
