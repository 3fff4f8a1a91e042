// LowBitGemm on a row-major matrix of codes:
//
//   output[m, n] = activation(row_scale[m] * col_scale[n] * dot(codes[m, :], weight[n, :]) + bias[n] + residual[m, n])
//
//   codes [m x k]            weights [n x k]           output [m x n]
//   | kBlockM rows |    x    | kBlockN rows |^T   ->   | one block |      tiled_gemm.cuh has the tile shapes.
#include "tiled_gemm.cuh"

namespace camoquant {

cudaError_t launch_gemm(QuantizedRows codes, int64_t m, const MatmulParams& matmul, const LaunchContext& context,
                        RadiusMeasurement* measurement) {
  const DenseAddressing addressing = {static_cast<int>(m), pad_channel_count(matmul.channels),
                                      matmul.get_code_row_bytes()};
  return launch_tiled_gemm(GemmKernelParams<DenseAddressing>{codes, addressing, matmul}, context, measurement);
}

}  // namespace camoquant
