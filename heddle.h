#pragma once

// All of Heddle's public interface. These are the headers that get installed.

#include <heddle/autograd/attention.h>
#include <heddle/autograd/attention_options.h>
#include <heddle/autograd/block_sparse.h>
#include <heddle/autograd/fused_attention.h>
#include <heddle/autograd/mask.h>
#include <heddle/autograd/norm.h>
#include <heddle/autograd/softmax.h>
#include <heddle/autograd/spatial_attention.h>
#include <heddle/core/api.h>
#include <heddle/core/block_pattern.h>
#include <heddle/core/files.h>
#include <heddle/core/yaml.h>
#include <heddle/core/yaml_fields.h>
#include <heddle/modules/alibi.h>
#include <heddle/modules/attention_options.h>
#include <heddle/modules/block_sparse_attention.h>
#include <heddle/modules/factory.h>
#include <heddle/modules/fused_attention.h>
#include <heddle/modules/fused_softmax.h>
#include <heddle/modules/spatial_attention.h>
#include <heddle/training/activation_checkpoint.h>
#include <heddle/training/autocast.h>
#include <heddle/training/checkpoint.h>
#include <heddle/training/context_parallel.h>
#include <heddle/training/data_parallel.h>
#include <heddle/training/freeze.h>
#include <heddle/training/gradcheck.h>
#include <heddle/training/loss_plot.h>
#include <heddle/training/loss_scaler.h>
#include <heddle/training/optimizer.h>
#include <heddle/training/ranks.h>
#include <heddle/training/safetensors.h>
#include <heddle/training/weights.h>
