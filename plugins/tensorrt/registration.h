#pragma once

#include <NvInferRuntime.h>

#include <vector>

namespace camoquant {

constexpr char kPluginNamespace[] = "camoquant";

// One creator for each node type. They live as long as the library is loaded.
const std::vector<nvinfer1::IPluginCreatorInterface*>& list_creators();

}  // namespace camoquant
