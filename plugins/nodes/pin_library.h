#pragma once

#include <dlfcn.h>

namespace camoquant {

// Makes dlclose leave this library loaded, for a host that keeps pointers into it beyond the handle's lifetime.
static inline void pin_library() {
  Dl_info library;
  if (dladdr(reinterpret_cast<void*>(&pin_library), &library))
    dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

}  // namespace camoquant
