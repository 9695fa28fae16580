// The baseline of `jitgemm bench compile`: a tile instantiated as other libraries do, through upstream CK's device
// operation and its invoker. jitgemm/bench/compile_upstream.py launches it on the emulator.
#include <ck/tensor_operation/gpu/element/element_wise_operation.hpp>

using ck::Sequence;
using Fp8 = ck::f8_t;
using Row = ck::tensor_layout::gemm::RowMajor;
using Column = ck::tensor_layout::gemm::ColumnMajor;
using PassThrough = ck::tensor_operation::element_wise::PassThrough;

constexpr auto NO_PADDING = ck::tensor_operation::device::GemmSpecialization::Default;
constexpr auto VERSION = PIPELINE == 1 ? ck::BlockGemmPipelineVersion::v1 : ck::BlockGemmPipelineVersion::v3;

// The smallest output shuffle, with the widest stores that use every thread.
constexpr int SHUFFLE_M = TILE_M / REPEATS_M, SHUFFLE_N = TILE_N / REPEATS_N;
constexpr int STORE_WIDTH = SHUFFLE_M * SHUFFLE_N / THREADS < 8 ? SHUFFLE_M * SHUFFLE_N / THREADS : 8;
using StoreThreads = Sequence<1, THREADS / (SHUFFLE_N / STORE_WIDTH), 1, SHUFFLE_N / STORE_WIDTH>;

#define OPERAND_COPY                                                                                        \
  /*threads*/ Sequence<TILE_K / 16, THREADS / (TILE_K / 16), 1>, /*thread order*/ Sequence<1, 0, 2>,        \
      /*access order*/ Sequence<1, 0, 2>, /*vector axis*/ 2, /*load*/ 16, /*write*/ 16, /*padding*/ false

#define TILE_ARGUMENTS(StoreWidths)                                                                         \
  TILE_M, TILE_N, TILE_K, /*K1*/ 16, 16, MFMA, MFMA, REPEATS_M, REPEATS_N, OPERAND_COPY, OPERAND_COPY,      \
      /*subtiles per shuffle*/ 1, 1, StoreThreads, StoreWidths, ck::BlockGemmPipelineScheduler::Intrawave, \
      VERSION, /*compute*/ Fp8
