// Error recording and input validation for the functions of the C interface.
#pragma once

#include "node.h"

namespace camoquant {

// Returns 0 without an `error`. Otherwise stores the message for camoquant_get_last_error, and returns 1.
int32_t record_error(Error error);

// Checks the count, the data types and the shapes of the `input_count` tensors in `inputs` against `node`.
Error check_inputs(const Node& node, const Tensor* inputs, int input_count);

}  // namespace camoquant
