// A GEMM, a 3 x 3 depthwise convolution and the next layer's optional quantizer:
//
//   hidden = fp16(activation(matmul(input codes))),  output = quantize(activation(depthwise(hidden)))
//
// A task computes a band of image rows, from a window of `hidden` that stays in its thread's L2 cache:
//
//   image row   0   1   2   3   4   5   6   7
//   band 0    | o   o   o | h                     A thread that continues with the next band moves the last two
//   band 1              h | o   o   o | h         rows of its window to the top, and does not compute them again.
//
// With too few bands to occupy the threads, `hidden` is computed completely, and each step is parallel instead.
#pragma once

#include <thread>

#include "depthwise.h"
#include "gemm.h"
#include "gemm_depthwise_params.h"
#include "quantize.h"

namespace camoquant::cpu {
namespace {

constexpr int kBandBytes = 384 << 10;
constexpr int kMinBandHeight = 2;
constexpr int kMinBandsPerThread = 4;  // Bounds the idle time, and the halos that threads compute twice.

// Consecutive rows of another source.
class RowRangeSource final : public RowSource {
 public:
  RowRangeSource(const RowSource& source, int64_t row_start, int64_t row_count)
      : RowSource(row_count, source.channel_count, source.min_fill_row_count), source_(source), row_start_(row_start) {}

  void fill_rows(int64_t row_start, int row_count, float* values, int pitch) const override {
    source_.fill_rows(row_start_ + row_start, row_count, values, pitch);
  }

 private:
  const RowSource& source_;
  int64_t row_start_;
};

class GemmDepthwiseRunner {
 public:
  GemmDepthwiseRunner(const GemmDepthwiseParams& layer, QuantizedRows input_codes, const WeightPanels& panels)
      : layer_(layer), input_codes_(input_codes), panels_(panels), shape_(layer.tokens.shape) {}

  void run_layer(ThreadPool& thread_pool) const {
    const int64_t row_bytes = int64_t{shape_.width} * layer_.matmul.n * sizeof(Half);
    const int band_height = std::max<int64_t>(kBandBytes / row_bytes / thread_pool.task_size_divisor, kMinBandHeight);
    const Partition bands(shape_.height, band_height);
    const int64_t task_count = shape_.batch_size * bands.get_range_count();
    // A thread pool does not report its size. The result is the same on both paths.
    static const int64_t max_thread_count = std::thread::hardware_concurrency();
    if (task_count * thread_pool.task_size_divisor < kMinBandsPerThread * max_thread_count) {
      Half* hidden = get_scratch<Half>(ScratchSlot::kSharedResult, shape_.get_token_count() * layer_.matmul.n);
      multiply_pixels(0, shape_.get_token_count(), hidden, thread_pool);
      return filter_pixels(hidden, shape_, 0, 0, shape_.get_token_count(), thread_pool);
    }
    static std::atomic<int64_t> next_task_id = 0;
    const int64_t task_id_start = next_task_id.fetch_add(task_count);
    const size_t window_bytes = (min(band_height, shape_.height) + 2) * row_bytes;
    thread_pool.parallel_for(task_count, [&](int64_t task_index) {
      thread_local int64_t previous_task_id = -1;
      const int64_t band_index = task_index % bands.get_range_count();
      const bool is_continuation = band_index > 0 && previous_task_id == task_id_start + task_index - 1;
      previous_task_id = -1;
      run_band(task_index / bands.get_range_count(), bands, band_index, is_continuation,
               static_cast<Half*>(get_scratch_bytes(ScratchSlot::kSharedResult, window_bytes)));
      previous_task_id = task_id_start + task_index;
    });
  }

 private:
  // With `is_continuation`, `window` holds the previous band's rows of `hidden`.
  void run_band(int64_t image_index, const Partition& bands, int64_t band_index, bool is_continuation,
                Half* window) const {
    const auto get_window_top = [&](int64_t index) { return std::max<int>(bands.get_start(index) - 1, 0); };
    const int top = get_window_top(band_index),
              bottom = std::min<int>(bands.get_start(band_index + 1) + 1, shape_.height);
    const int64_t width = shape_.width, row_size = width * layer_.matmul.n;
    const int64_t token_start = (image_index * shape_.height + top) * width;
    const int kept_row_count = is_continuation ? 2 : 0;
    if (is_continuation)
      std::memmove(window, window + (top - get_window_top(band_index - 1)) * row_size,
                   kept_row_count * row_size * sizeof(Half));
    ThreadPool calling_thread;
    if (top + kept_row_count < bottom)
      multiply_pixels(token_start + kept_row_count * width, (bottom - top - kept_row_count) * width,
                      window + kept_row_count * row_size, calling_thread);
    filter_pixels(window, {1, bottom - top, shape_.width}, token_start, (bands.get_start(band_index) - top) * width,
                  bands.get_length(band_index) * width, calling_thread);
  }

  void multiply_pixels(int64_t token_start, int64_t token_count, Half* hidden, ThreadPool& thread_pool) const {
    MatmulParams matmul = layer_.matmul;
    matmul.output = hidden;
    run_gemm(offset_rows(input_codes_, token_start, matmul.get_code_row_bytes()), token_count, matmul, panels_,
             thread_pool);
  }

  // Writes the outputs for `pixel_count` pixels from `pixel_start` of `hidden`, whose pixel 0 is token `token_start`.
  void filter_pixels(const Half* hidden, FeatureMapShape hidden_shape, int64_t token_start, int64_t pixel_start,
                     int64_t pixel_count, ThreadPool& thread_pool) const {
    DepthwiseParams depthwise = layer_.depthwise;
    depthwise.input.data = hidden, depthwise.input.shape = hidden_shape;
    const DepthwiseRowSource pixels(
        {depthwise.input, kDepthwiseGeometry, depthwise.filter_table, depthwise.activation});
    const RowRangeSource source(pixels, pixel_start, pixel_count);
    const int64_t row_start = token_start + pixel_start;
    if (layer_.output)
      return write_rows(source, static_cast<Half*>(layer_.output) + row_start * source.channel_count, thread_pool);
    run_quantize(source, hidden_shape.batch_size, layer_.output_quantizer,
                 offset_rows(layer_.codes, row_start, layer_.output_quantizer.get_row_bytes()), thread_pool);
  }

  const GemmDepthwiseParams& layer_;
  QuantizedRows input_codes_;
  const WeightPanels& panels_;
  FeatureMapShape shape_;
};

// `input_codes` are the result of the input quantizer of `layer`.
void run_gemm_depthwise(const GemmDepthwiseParams& layer, QuantizedRows input_codes, const WeightPanels& panels,
                        ThreadPool& thread_pool) {
  GemmDepthwiseRunner(layer, input_codes, panels).run_layer(thread_pool);
}

}  // namespace
}  // namespace camoquant::cpu
