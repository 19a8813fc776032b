#pragma once

#include <heddle/modules/block_layer.h>

#include <vector>

namespace heddle::modules {

/// Returns the default options of each module that YAML can put in a block's slot. `add_yaml_module` adds one.
std::vector<BlockSlot> known_block_layers();

}  // namespace heddle::modules
