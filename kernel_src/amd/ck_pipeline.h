// The LDS layouts and global-to-LDS copies that CK's blockwise pipelines require from their caller.
#include "amd/clang_versions.h"
#include "amd/ck_versions.h"
#include "amd/epilogue.h"
#include "amd/ck_operand_read.h"

#include <ck/tensor_operation/gpu/block/blockwise_gemm_pipeline_xdlops_base.hpp>

using Fp8 = ck::f8_t;
using ck::Number;
using ck::Sequence;

constexpr int LOADS_PER_ROW = TILE_K / LOAD_BYTES;

template <int... VALUES>
constexpr auto number_tuple = ck::make_tuple(Number<VALUES>{}...);

// CK's two LDS layouts that avoid bank conflicts.
enum SharedLayout { SWIZZLED, PADDED };

template <SharedLayout LAYOUT, int ROWS, int REPEATS>
struct SharedOperand {
  static constexpr int ROW_STRIDE = LAYOUT == PADDED ? LOAD_BYTES : TILE_K;
  static constexpr int LOAD_STRIDE = LAYOUT == PADDED ? (ROWS + 1) * LOAD_BYTES : LOAD_BYTES;

  // CK needs only the lengths of (repeat, wave, MFMA row, k). OperandRead takes its addresses from `get_offset`.
  struct View
      : decltype(ck::make_naive_tensor_descriptor_packed(number_tuple<REPEATS, ROWS / REPEATS / MFMA, MFMA, TILE_K>)) {
    using Owner = SharedOperand;
  };
  using Lengths = decltype(ck::make_naive_tensor_descriptor_packed(number_tuple<LOADS_PER_ROW, ROWS, LOAD_BYTES>));
  static constexpr int WAVE_ROWS = REPEATS * MFMA;

  alignas(LOAD_BYTES) u8 bytes[(ROWS + (LAYOUT == PADDED)) * TILE_K];

  DEVICE auto make_ck_buffer() {
    return ck::make_dynamic_buffer<ck::AddressSpaceEnum::Lds>(reinterpret_cast<Fp8*>(bytes), sizeof(bytes));
  }

  // The offset of vector `load + load_step` of `row`. The two terms have no set bit in common, so each constant
  // `load_step` costs at most one instruction. The swizzle depends only on the MFMA row, so that one address
  // register serves all repeats.
  DEVICE static u32 get_offset(u32 row, u32 load, u32 load_step = 0) {
    if (LAYOUT == PADDED) return row * ROW_STRIDE + load * LOAD_STRIDE + load_step * LOAD_STRIDE;
    return (row * ROW_STRIDE | (load ^ row % MFMA % LOADS_PER_ROW) * LOAD_STRIDE) ^ load_step * LOAD_STRIDE;
  }

  // `row_step` is a constant. Its multiples of MFMA do not affect the swizzle, and become an immediate offset.
  DEVICE void write(u32 row, u32 row_step, u32 load, Vector<u32, 4> data) {
    u8* base = bytes + row_step / MFMA * MFMA * ROW_STRIDE;
    write_memory<LOAD_BYTES>(base + get_offset(row + row_step % MFMA, load), data);
  }
};

// A placeholder for pipeline arguments that only CK's own copy classes read.
struct Unused {};

// A deep tile has few K tiles, so the latency of the first loads and the work of the last iteration matter more.
constexpr bool IS_DEEP_TILE = TILE_K > SCALE_BLOCK;
constexpr int PREFETCHED_TILES = IS_DEEP_TILE ? 2 : 1;

// Copies K tiles from global memory to LDS, with the instructions of CK's ThreadGroupTensorSliceTransfer. That
// class is slow to compile, and it masks the end of K by waiting for each load and overwriting it.
template <int ROWS, class Source = Operand>
struct TileCopy {
  static constexpr int ROWS_PER_STEP = THREADS / LOADS_PER_ROW, STEPS = ROWS / ROWS_PER_STEP;
  static_assert(STEPS * ROWS_PER_STEP == ROWS);

  const Source operand;
  const int row = get_thread_index() / LOADS_PER_ROW, load = get_thread_index() % LOADS_PER_ROW;
  int k = load * LOAD_BYTES;
  int read_count = 0;  // up to PREFETCHED_TILES; a constant after inlining
  Vector<u32, 4> registers[STEPS], prefetched[PREFETCHED_TILES][STEPS];

  // Not a loop: until that is unrolled it splits the mainloop into blocks, and LLVM sinks MFMAs into the later ones.
  template <class Function>
  DEVICE static void for_each_step(Function function) { ck::static_for<0, STEPS, 1>{}(function); }

  // Issues the loads of one of the pipeline's first RunRead calls, which the rest of the prologue then overlaps.
  DEVICE void prefetch(int tile) { load_tile(k + tile * TILE_K, prefetched[tile]); }

  DEVICE void load_tile(int k, Vector<u32, 4> (&destination)[STEPS]) const {
    for_each_step([&](int step) { destination[step] = operand.load(row, k, step * ROWS_PER_STEP); });
  }

  DEVICE void RunRead(Unused, Unused) {
    if (read_count == PREFETCHED_TILES) return load_tile(k, registers);
    // A queue, because indexing by read_count makes clang 19 and 20 keep this object in scratch memory.
    for_each_step([&](int step) {
      registers[step] = prefetched[0][step];
      prefetched[0][step] = prefetched[PREFETCHED_TILES - 1][step];
    });
    read_count++;
  }

  DEVICE void MoveSrcSliceWindow(Unused, Unused) { k += TILE_K; }

  template <class Shared, class Buffer>
  DEVICE void RunWrite(Shared* shared, Buffer&) {
    for_each_step([&](int step) { shared->write(row, step * ROWS_PER_STEP, load, registers[step]); });
  }
};

template <SharedLayout LAYOUT>
union SharedMemory {
  using X = SharedOperand<LAYOUT, TILE_M, REPEATS_M>;
  using W = SharedOperand<LAYOUT, TILE_N, REPEATS_N>;
  struct {
    X x;
    W w;
  };
  Staging staging;
};

// The template arguments of the base class of CK's blockwise pipelines, and those of the pipelines.
#define BASE_ARGUMENTS(Shared)                                                                                   \
  THREADS, /*x, w, compute*/ Fp8, Fp8, Fp8, /*accumulator*/ float, Shared::X::Lengths, Shared::W::Lengths,       \
      Shared::X::View, Shared::W::View, LOAD_BYTES, LOAD_BYTES, TILE_M, TILE_N, TILE_K, MFMA, MFMA, REPEATS_M,   \
      REPEATS_N, BYTES_PER_MFMA_OPERAND
#define PIPELINE_ARGUMENTS(Shared) ck::BlockGemmPipelineScheduler::Intrawave, BASE_ARGUMENTS(Shared)

// Sets TransposeC, which swaps the MFMA's operands as the epilogue requires, for pipelines that do not expose it.
#define TRANSPOSE_ACCUMULATORS(Shared)                                        \
  template <>                                                                 \
  struct ck::BlockwiseGemmXdlops_pipeline_base<BASE_ARGUMENTS(Shared), false> \
      : ck::BlockwiseGemmXdlops_pipeline_base<BASE_ARGUMENTS(Shared), true> {}

// A CK pipeline is a mainloop and a tail, specialized on the K tile count. Tiles past the end of K load as zeros, so
// the mainloop can process the tail's tiles too, and one binary serves every K. A TailNumber that the pipeline does
// not implement omits the tail, which compiles faster, but the last iteration then copies a tile of zeros through LDS.
// Deep tiles therefore keep a tail, which only multiplies the last K tile.
constexpr bool HAS_LOOP = true, HAS_TAIL = IS_DEEP_TILE;
constexpr auto NO_TAIL = ck::TailNumber::Empty;

// CK's loops run at least once.
DEVICE int count_loop_iterations(const WorkTile& tile) {
  return (tile.k_length - 1 >> __builtin_ctz(TILE_K)) + !HAS_TAIL;
}

// Every TileCopy must pass through this before the pipeline runs.
template <class... Copies>
DEVICE void prefetch_tiles(Copies&... copies) {
#pragma unroll
  for (int tile = 0; tile < PREFETCHED_TILES; tile++) {
    (copies.prefetch(tile), ...);
    __builtin_amdgcn_sched_barrier(0);
  }
}

template <class CkAccumulators>
DEVICE void copy_accumulators(CkAccumulators& ck_accumulators, Accumulators& accumulators) {
  ck::static_for<0, REPEATS_M * REPEATS_N, 1>{}([&](auto subtile) {
    accumulators[subtile / REPEATS_N][subtile % REPEATS_N] =
        ck_accumulators.GetVectorTypeReference(Number<subtile * ACCUMULATORS_PER_MFMA>{})
            .template AsType<Vector<float, ACCUMULATORS_PER_MFMA>>()[Number<0>{}];
  });
}

#define CK_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, WAVES_PER_SIMD) KERNEL_NAME
