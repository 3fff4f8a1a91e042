// Per-thread arrays of consecutive values, with vectorized loads and stores.
#pragma once

#include <type_traits>

#include "kernels.h"
#include "warp_utils.cuh"

namespace camoquant {

template <class T, int kElementCount>
struct alignas(sizeof(T) * kElementCount % 16 == 0  ? 16
               : sizeof(T) * kElementCount % 8 == 0 ? 8
                                                    : sizeof(T)) AlignedArray {
  T values[kElementCount];

  __device__ __forceinline__ T& operator[](int index) { return values[index]; }
  __device__ __forceinline__ const T& operator[](int index) const { return values[index]; }
};

using FloatVector = AlignedArray<float, kVectorSize>;

// kElementCount values of T in their memory representation. It uses 32-bit words, because the compiler would move a
// struct of __half one element at a time.
template <class T, int kElementCount>
using PackedWords = AlignedArray<uint32_t, kElementCount * sizeof(T) / 4>;

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& source) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(static_cast<void*>(&result), &source, sizeof(result));
  return result;
}

template <int kElementCount, class T>
__device__ __forceinline__ PackedWords<T, kElementCount> load_words(const T* source) {
  return *reinterpret_cast<const PackedWords<T, kElementCount>*>(source);
}

template <class T, int kWordCount>
__device__ __forceinline__ auto convert_to_floats(const AlignedArray<uint32_t, kWordCount>& words) {
  AlignedArray<float, kWordCount * 4 / sizeof(T)> floats;
#pragma unroll
  for (int i = 0; i < kWordCount; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      floats[i] = bit_cast<float>(words[i]);
    } else {
      const float2 pair = __half22float2(bit_cast<__half2>(words[i]));
      floats[2 * i] = pair.x, floats[2 * i + 1] = pair.y;
    }
  }
  return floats;
}

template <int kElementCount, class T>
__device__ __forceinline__ AlignedArray<float, kElementCount> load_floats(const T* source) {
  return convert_to_floats<T>(load_words<kElementCount>(source));
}

__device__ __forceinline__ uint32_t pack_half2(float low, float high) {
  return bit_cast<uint32_t>(__floats2half2_rn(low, high));
}

template <int kElementCount>
__device__ __forceinline__ void store_floats(__half* destination, const AlignedArray<float, kElementCount>& floats) {
  PackedWords<__half, kElementCount> words;
#pragma unroll
  for (int i = 0; i < kElementCount / 2; ++i) words[i] = pack_half2(floats[2 * i], floats[2 * i + 1]);
  *reinterpret_cast<PackedWords<__half, kElementCount>*>(destination) = words;
}

template <int kElementCount>
__device__ __forceinline__ void store_floats(float* destination, const AlignedArray<float, kElementCount>& floats) {
  *reinterpret_cast<AlignedArray<float, kElementCount>*>(destination) = floats;
}

// Loads row[start : start + 8], with zeros from `length` on. `row` must be aligned if `length` is a multiple of 8.
template <class T>
__device__ __forceinline__ FloatVector load_padded_vector(const T* row, int start, int length) {
  FloatVector vector = {};
  if (length % kVectorSize == 0) return start < length ? load_floats<kVectorSize>(row + start) : vector;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i)
    if (start + i < length) vector[i] = row[start + i];
  return vector;
}

// Stores row[start : min(start + 8, length)], for start < length. The alignment is as for load_padded_vector.
__device__ __forceinline__ void store_clipped_vector(__half* row, int start, int length, const FloatVector& vector) {
  if (length % kVectorSize == 0) return store_floats(row + start, vector);
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i)
    if (start + i < length) row[start + i] = __float2half_rn(vector[i]);
}

// Calls `callback` with `data` cast to const __half* or const float*.
template <class Callback>
__device__ __forceinline__ void dispatch_data_type(const void* data, DataType data_type, Callback callback) {
  if (data_type == DataType::kFloat16)
    callback(static_cast<const __half*>(data));
  else
    callback(static_cast<const float*>(data));
}

// Rotates `items` left by one. A rolled loop can process items[0] and then rotate, which avoids the dynamic indexing
// that would move the array to local memory.
template <class T, int kElementCount>
__device__ __forceinline__ void rotate_array(T (&items)[kElementCount]) {
  const T front = items[0];
#pragma unroll
  for (int i = 1; i < kElementCount; ++i) items[i - 1] = items[i];
  items[kElementCount - 1] = front;
}

}  // namespace camoquant
