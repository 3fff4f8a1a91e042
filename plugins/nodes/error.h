// Error messages. Nothing is formatted or allocated unless a check fails.
#pragma once

#include <cstdio>
#include <optional>
#include <string>
#include <type_traits>

#include "shape.h"

namespace camoquant {

// The message of a failed check, or nothing.
using Error = std::optional<std::string>;

// Returns `value`, a number or a string, as text.
template <class T>
std::string format_value(const T& value) {
  if constexpr (std::is_floating_point_v<T>) {
    char text[32];
    std::snprintf(text, sizeof(text), "%g", value);
    return text;
  } else if constexpr (std::is_integral_v<T>) {
    return std::to_string(value);
  } else {
    return value;
  }
}

// Returns the `element_count` elements of `values` in the form [1, 2].
template <class T>
std::string format_list(const T* values, int element_count) {
  std::string text = "[";
  for (int i = 0; i < element_count; ++i) text += (i ? ", " : "") + format_value(values[i]);
  return text + "]";
}

inline std::string format_value(const Shape<int64_t>& shape) { return format_list(shape.dims, shape.rank); }

template <class T, size_t kLength>
std::string format_value(const std::array<T, kLength>& values) {
  return format_list(values.data(), kLength);
}

// Returns `pattern` with each {} replaced by the next of `values`.
template <class... Values>
__attribute__((cold, noinline)) Error format_error(const char* pattern, const Values&... values) {
  std::string message = pattern;
  (message.replace(message.find("{}"), 2, format_value(values)), ...);
  return message;
}

}  // namespace camoquant
