// Quantizer arithmetic. `Real` is a float on the GPU and a SIMD vector on the CPU; each back end has its own real.h.
#pragma once

#include "arguments.h"
#include "real.h"

namespace camoquant {

constexpr float kMinScale = 1e-20f;
constexpr float kDegenerateRatio = 1.f / 1024;

// Adding 1.5 * 2^23 rounds a small float to the nearest integer (ties to even) and leaves it in the low mantissa byte.
// The GPU's conversion instructions have an eighth of the throughput of this addition.
constexpr float kRoundingBias = 3 << 22;

// A static uniform quantizer: one column of the quantization parameter table.
template <class Real>
struct StaticQuantizer {
  Real origin, inverse_step_size, max_level, multiplier, min_code;

  // Returns code + kRoundingBias, whose low byte is the int8 code.
  CAMOQUANT_INLINE Real compute_biased_code(Real value) const {
    const Real level =
        fminf(fmaxf((value - origin) * inverse_step_size, 0.f), max_level) + kRoundingBias - kRoundingBias;
    return level * multiplier + (min_code + kRoundingBias);
  }

  CAMOQUANT_INLINE Real get_code_scale() const { return 1.f / (inverse_step_size * multiplier); }
};

static_assert(sizeof(StaticQuantizer<float>) == kQuantTableRows * sizeof(float));

// `load_row(index)` returns the quantizer's entry in that row of the table.
template <class LoadRow>
CAMOQUANT_INLINE auto load_static_quantizer(LoadRow load_row) {
  return StaticQuantizer<decltype(load_row(0))>{load_row(0), load_row(1), load_row(2), load_row(3), load_row(4)};
}

// Division by a precomputed reciprocal. One Newton correction gives the rounded quotient, without the branches that
// IEEE division needs for extreme exponents.
template <class Real>
struct FastDivider {
  Real divisor, reciprocal;

  CAMOQUANT_INLINE explicit FastDivider(Real divisor) : divisor(divisor), reciprocal(approximate_reciprocal(divisor)) {
    reciprocal = fmaf(fmaf(-divisor, reciprocal, 1.f), reciprocal, reciprocal);
  }

  CAMOQUANT_INLINE Real compute_quotient(Real dividend) const {
    const Real estimate = dividend * reciprocal;
    return fmaf(fmaf(-estimate, divisor, dividend), reciprocal, estimate);
  }
};

// Returns min(radius, bound), or `fallback` if `bound` is negligible relative to `radius`.
CAMOQUANT_INLINE float apply_radius_bound(float radius, float bound, float fallback) {
  return bound > kDegenerateRatio * radius ? fminf(radius, bound) : fallback;
}

// Returns a group's clip radius under percentile clipping and DCRP. `group` provides get_ranked_magnitude(rank) and
// compute_stddev().
template <class Group>
CAMOQUANT_INLINE float compute_clip_radius(float max_magnitude, const Group& group, const GroupParams& group_params) {
  float radius = max_magnitude;
  if (group_params.radius_rank > 0)
    radius = apply_radius_bound(radius, group.get_ranked_magnitude(group_params.radius_rank), radius);
  if (group_params.zero_bin_rank > 0) {
    const float max_level = get_max_level(group_params);
    const float step_size_bound = max_level * (group_params.tau * group.compute_stddev());
    const float zero_bin_bound = 2 * max_level * group.get_ranked_magnitude(group_params.zero_bin_rank);
    const float fallback = group_params.min_radius_ratio > 0.f ? radius : 0.f;
    const float projected_radius = fminf(apply_radius_bound(radius, step_size_bound, fallback),
                                         apply_radius_bound(radius, zero_bin_bound, fallback));
    radius = fmaxf(projected_radius, group_params.min_radius_ratio * radius);
  }
  return max_magnitude == INFINITY ? INFINITY : radius;
}

// Returns the maximum code before the group multiplier.
template <QuantScheme kScheme>
constexpr int get_quant_max(const QuantizerParams& quantizer) {
  return kScheme == QuantScheme::kBalanced ? BalancedCodeRange(quantizer).quant_max : get_max_level(quantizer.groups);
}

// Returns the float scale that a set of groups shares. `get_max_radius()` returns their maximum clip radius.
template <QuantScheme kScheme, class GetMaxRadius>
CAMOQUANT_INLINE auto compute_shared_scale(const QuantizerParams& quantizer, bool is_fixed,
                                           GetMaxRadius get_max_radius) {
  const float max_code = get_quant_max<kScheme>(quantizer) * quantizer.groups.max_multiplier;
  const auto scale = fmaxf(is_fixed ? quantizer.groups.fixed_scale : get_max_radius() / max_code, kMinScale);
  return fmaf(scale, 0.f, scale);  // Maps infinity to NaN, which a ReLU after the matmul cannot hide.
}

// Computes the step sizes of groups that share one scale.
template <QuantScheme kScheme, class Real>
class GroupStepSizes {
 public:
  CAMOQUANT_INLINE GroupStepSizes(const QuantizerParams& quantizer, Real scale)
      : quantizer_(quantizer),
        scale_(scale),
        unit_radius_(scale * static_cast<float>(get_quant_max<kScheme>(quantizer))) {}

  // Returns the minimum multiplier for which quant_max * multiplier * scale covers `radius`.
  CAMOQUANT_INLINE Real compute_multiplier(Real radius) const {
    const float max_multiplier = quantizer_.groups.max_multiplier;
    return fmaxf(fminf(ceilf(unit_radius_.compute_quotient(radius)), max_multiplier), 1.f);
  }

  CAMOQUANT_INLINE Real compute_inverse_step_size(Real multiplier) const {
    if constexpr (kScheme == QuantScheme::kBalanced)
      multiplier = static_cast<float>(BalancedCodeRange(quantizer_).level_stride) * multiplier;
    return FastDivider<Real>(multiplier * scale_).reciprocal;
  }

 private:
  const QuantizerParams& quantizer_;
  Real scale_;
  FastDivider<Real> unit_radius_;
};

// Maps a value to its unrounded level. Levels are signed for kTokenGroups, and start at 0 for kBalanced.
template <QuantScheme kScheme>
class LevelMapper {
 public:
  constexpr explicit LevelMapper(const QuantizerParams& quantizer) : max_level_(get_quant_max<kScheme>(quantizer)) {
    if constexpr (kScheme == QuantScheme::kBalanced) {
      const BalancedCodeRange range(quantizer);
      const float inverse_stride = range.level_stride == 2 ? .5f : 1.f;
      zero_point_ = -range.quant_min * inverse_stride,
      max_level_ = (range.quant_max - range.quant_min) * inverse_stride;
    }
  }

  constexpr float get_max_level() const { return max_level_; }

  // For kBalanced only.
  template <class Real>
  CAMOQUANT_INLINE Real compute_unclamped_level(Real value, Real inverse_step_size) const {
    return fmaf(value, inverse_step_size, zero_point_);
  }

  // kNeedsClamp may be false for a token group whose clip radius is its maximum magnitude.
  template <bool kNeedsClamp = true, class Real>
  CAMOQUANT_INLINE Real compute_level(Real value, Real inverse_step_size) const {
    if constexpr (kScheme == QuantScheme::kBalanced)
      return fminf(fmaxf(compute_unclamped_level(value, inverse_step_size), 0.f), max_level_);
    value = multiply_unfused(value, inverse_step_size);
    return kNeedsClamp ? fminf(fmaxf(value, -max_level_), max_level_) : value;
  }

 private:
  float zero_point_ = 0.f, max_level_;
};

}  // namespace camoquant
