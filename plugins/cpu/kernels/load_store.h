// Vector loads and stores of FP16 and FP32 values, with bounds.
#pragma once

#include <type_traits>

#include "float_vector.h"

namespace camoquant::cpu {
namespace {

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

// A function with an `element_count` parameter accesses only that many elements, and loads zeros for the rest.
// kFullCount selects the full vector at compile time.
constexpr Constant<INT32_MAX> kFullCount;

template <class Vector, class T>
CAMOQUANT_INLINE Vector load_vector(const T* source, int element_count = kFullCount) {
  if (element_count < static_cast<int>(sizeof(Vector) / sizeof(T)))
    return load_partial_vector<Vector>(source, max(element_count, 0) * sizeof(T));
  Vector values;
  std::memcpy(&values, source, sizeof(values));
  return values;
}

template <class Vector, class T>
CAMOQUANT_INLINE void store_vector(T* destination, Vector values, int element_count = kFullCount) {
  if (element_count < static_cast<int>(sizeof(Vector) / sizeof(T)))
    return store_partial_vector(destination, values, max(element_count, 0) * sizeof(T));
  std::memcpy(destination, &values, sizeof(values));
}

template <int kVectorCount = 1, class T>
CAMOQUANT_INLINE FloatVector<kVectorCount> load_floats(const T* source, int element_count = kFullCount) {
  FloatVector<kVectorCount> values;
  CAMOQUANT_UNROLL
  for (int i = 0; i < kVectorCount; ++i) {
    if constexpr (std::is_same_v<T, Half>)
      values[i] = CAMOQUANT_INTRINSIC(cvtph_ps)(
          load_vector<HalfRegister>(source + i * kLaneCount, element_count - i * kLaneCount));
    else
      values[i] = load_vector<FloatRegister>(source + i * kLaneCount, element_count - i * kLaneCount);
  }
  return values;
}

template <int kVectorCount, class T>
CAMOQUANT_INLINE void store_floats(T* destination, const FloatVector<kVectorCount>& values,
                                   int element_count = kFullCount) {
  CAMOQUANT_UNROLL
  for (int i = 0; i < kVectorCount; ++i) {
    if constexpr (std::is_same_v<T, Half>)
      store_vector(destination + i * kLaneCount, CAMOQUANT_INTRINSIC(cvtps_ph)(values[i], _MM_FROUND_TO_NEAREST_INT),
                   element_count - i * kLaneCount);
    else
      store_vector(destination + i * kLaneCount, values[i], element_count - i * kLaneCount);
  }
}

// Replaces the lanes from `element_count` on with `fill_value`.
CAMOQUANT_INLINE FloatVector<> mask_tail(FloatVector<> values, int element_count, float fill_value) {
  if (element_count == kFullCount) return values;
  return kLaneIndices < static_cast<uint32_t>(element_count) ? values[0] : FloatVector<>(fill_value)[0];
}

// Stores the low byte of each lane. `biased_codes` must include kRoundingBias.
template <int kCodeCount = kLaneCount>
CAMOQUANT_INLINE void store_codes(int8_t* destination, FloatVector<> biased_codes) {
  const __m128i codes = pack_low_bytes(biased_codes[0]);
  std::memcpy(destination, &codes, kCodeCount);
}

// Calls callback(start, element_count) for each span of kVectorCount registers in [0, length). `element_count` is
// kFullCount, except for a partial last span.
template <int kVectorCount = 1, class Callback>
CAMOQUANT_INLINE void for_each_vector(int length, Callback callback) {
  int start = 0;
  for (; start + kVectorCount * kLaneCount <= length; start += kVectorCount * kLaneCount) callback(start, kFullCount);
  if (start < length) callback(start, length - start);
}

template <class From, class To>
CAMOQUANT_INLINE void copy_row(const From* source, To* destination, int length) {
  for_each_vector(length, [&](int start, auto element_count) {
    store_floats(destination + start, load_floats(source + start, element_count), element_count);
  });
}

// Calls `callback` with a null Half* or float*, as a type tag.
template <class Callback>
CAMOQUANT_INLINE void dispatch_data_type(DataType data_type, Callback callback) {
  data_type == DataType::kFloat16 ? callback(static_cast<Half*>(nullptr)) : callback(static_cast<float*>(nullptr));
}

// Calls `callback` with `runtime_count`, from 1 to kMaxCount, as a compile-time constant.
template <int kMaxCount, class Callback>
CAMOQUANT_INLINE void dispatch_count(int runtime_count, Callback callback) {
  if constexpr (kMaxCount > 1) {
    if (runtime_count < kMaxCount) return dispatch_count<kMaxCount - 1>(runtime_count, callback);
  }
  callback(Constant<kMaxCount>());
}

}  // namespace
}  // namespace camoquant::cpu
