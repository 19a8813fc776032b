#pragma once

// What a backward pass can learn of the nodes that get its gradients. It may take a shortcut to one of them only where
// nobody could tell the difference.

#include <heddle/autograd/support/function.h>

namespace heddle::autograd {

/// Whether autograd's engine runs the pass on real tensors, records no graph of it, and shows no hook its results.
bool is_plain_backward_pass(const Backward& state);

/// For a plain pass, returns the node that gets an input's gradient as that of its own first output, if nothing else
/// can read that gradient or add to it. Otherwise it returns null.
torch::autograd::Node* sole_reader_of(const Backward& state, size_t input);

}  // namespace heddle::autograd
