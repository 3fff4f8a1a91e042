// The two entry points that IPluginRegistry::loadLibrary looks up. The library does not link to TensorRT, which would
// tie it to one major version.
#include <deque>

#include "plugin.h"

using namespace camoquant;

const std::vector<trt::IPluginCreatorInterface*>& camoquant::list_creators() {
  static std::deque<PluginCreator> creators(list_fused_ops().begin(), list_fused_ops().end());
  static const auto pointers = [] {
    std::vector<trt::IPluginCreatorInterface*> result;
    for (PluginCreator& creator : creators) result.push_back(&creator);
    return result;
  }();
  return pointers;
}

CAMOQUANT_API trt::IPluginCreatorInterface* const* getCreators(int32_t& creator_count) {
  creator_count = list_creators().size();
  return list_creators().data();
}

CAMOQUANT_API void setLoggerFinder(trt::ILoggerFinder*) {}
