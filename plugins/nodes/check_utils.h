// The functions that the generated checks call.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

namespace camoquant {

// Each overload converts an attribute's `value` to a type in which the checks' arithmetic cannot overflow.
template <class IntegerOrEnum>
constexpr int64_t promote_attribute(const IntegerOrEnum& value) {
  return static_cast<int64_t>(value);
}

constexpr float promote_attribute(const float& value) { return value; }

template <class T, size_t kLength>
auto promote_attribute(const T (&value)[kLength]) {
  std::array<decltype(promote_attribute(value[0])), kLength> result;
  std::copy_n(value, kLength, result.begin());
  return result;
}

// Stores `value` in `field`, an int32 or an enum.
template <class Field>
void assign_field(Field& field, int64_t value) {
  field = static_cast<Field>(value);
}

// Returns whether `value` is a positive power of two.
constexpr bool is_power_of_two(int64_t value) { return value > 0 && (value & (value - 1)) == 0; }

// Returns whether `choices` contains `value`.
inline bool is_one_of(int64_t value, std::initializer_list<int64_t> choices) {
  return std::find(choices.begin(), choices.end(), value) != choices.end();
}

// Returns whether each of `values` is at least `minimum` and at most `maximum`.
template <size_t kLength>
bool are_in_range(const std::array<int64_t, kLength>& values, int64_t minimum, int64_t maximum) {
  return std::all_of(values.begin(), values.end(), [&](int64_t value) { return minimum <= value && value <= maximum; });
}

// Returns whether none of `values` is an infinity or a NaN.
template <size_t kLength>
bool are_finite(const std::array<float, kLength>& values) {
  return std::all_of(values.begin(), values.end(), [](float value) { return std::isfinite(value); });
}

}  // namespace camoquant
