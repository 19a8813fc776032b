#pragma once

// What Gemma 2, 3 and 4 share.

#include <heddle/models/decoder_config.h>
#include <heddle/models/settings.h>

namespace heddle::models {

/// Returns a family with GeGLU, and with the sizes that every Gemma has by default.
constexpr DecoderFamily gemma_family(const char* architecture, const char* defaults, const char* fixed) {
  return {.architecture = architecture,
          .series_defaults = R"({"hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8,
                                 "num_key_value_heads": 4, "head_dim": 256, "pad_token_id": 0,
                                 "tie_word_embeddings": true})",
          .defaults = defaults,
          .fixed = fixed,
          .activation_key = "hidden_activation",
          .activation = Activation::kGeluTanh};
}

/// A decoder with scaled embeddings, sandwich norms and an optional cap on its logits.
class GemmaConfig : public DecoderConfig {
 protected:
  GemmaConfig(const nlohmann::json& json, const DecoderFamily& family) : DecoderConfig(json, family) {
    scales_embeddings = true;
    logit_softcap = read_real(settings_, "final_logit_softcapping", 0);
    block.norm_placement(NormPlacement::kSandwich);
  }
};

}  // namespace heddle::models
