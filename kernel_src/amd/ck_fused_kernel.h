// `linear` in one launch: a dense GEMM of one row tile whose workgroups each quantize x. The mainloop and the epilogue
// are those of the tile's ordinary kernel, so the results have the same bits. Include the pipeline's header first.
#include "amd/fused_quantizer.h"

using FusedXCopy = TileCopy<TILE_M, QuantizedX>;
static_assert(IS_DIRECT_STORE && WAVES_M == 1 && THREADS <= QUANTIZER_THREADS);

#ifdef QUANTIZES_GROUPS

constexpr ScaleFormat SCALE_FORMAT = SCALE_FORMAT_BLOCK;

// As ScaleCopy, for the scales in LDS.
struct SharedScaleCopy {
  const float* scales;
  int block_count, block = 0;

  DEVICE void prefetch() {}

  template <class Layout, class Origin, class Registers>
  DEVICE void Run(Unused, Unused, Layout, Origin, Registers& registers) const {
    ck::static_for<0, BLOCKS_PER_TILE, 1>{}([&](auto i) { registers(i) = scales[min_of(block + i, block_count)]; });
  }

  DEVICE void MoveSrcSliceWindow(Unused, int step) { block += step; }
};

template <class WCopy>
DEVICE void run_mainloop(const Launch& launch, const WorkTile& tile, FusedXCopy& x_copy, WCopy& w_copy,
                         EpilogueTerms&, Shared& shared, Accumulators& accumulators) {
  const auto run_with_access = [&](ScaleAccess access) __attribute__((always_inline)) {
    struct {
      SharedScaleCopy x;
      ScaleCopy<1> w;
    } scales{{x_copy.operand.get_scales(get_term_row(tile)), x_copy.operand.count_blocks()},
             make_block_scales(access, launch, tile, get_scale_column(tile)).w};
    run_block_pipeline(tile, x_copy, w_copy, scales, shared, accumulators);
  };
  if (launch.scale_access != ANY_LAYOUT) run_with_access(FP32_SCALARS);
  else run_with_access(ANY_LAYOUT);
}

#else

constexpr ScaleFormat SCALE_FORMAT = SCALE_FORMAT_ROW;

template <class WCopy>
DEVICE void run_mainloop(const Launch&, const WorkTile& tile, FusedXCopy& x_copy, WCopy& w_copy, EpilogueTerms& terms,
                         Shared& shared, Accumulators& accumulators) {
  terms.x_scale = x_copy.operand.get_scales(get_term_row(tile))[0];
  run_row_pipeline(tile, x_copy, w_copy, shared, accumulators);
}

#endif

extern "C" __global__ void __launch_bounds__(QUANTIZER_THREADS, WAVES_PER_SIMD) KERNEL_NAME(const Arguments) {
  SHARED Shared shared;
  const Launch launch = load_launch();
  __builtin_assume(launch.mode == SINGLE_ROW_TILE);
  const WorkTile tile = schedule_tile(launch);
  EpilogueTerms terms = load_epilogue_terms(launch, tile, SCALE_FORMAT);

  // Waves past THREADS only quantize, so their loads of w get an empty K range.
  const bool is_gemm_wave =
      THREADS == QUANTIZER_THREADS || __builtin_amdgcn_readfirstlane(get_thread_index()) < THREADS;
  WorkTile w_tile = tile;
  if (!is_gemm_wave) w_tile.k_length = 0;
  auto w_copy = make_w_copy(launch.w_row_stride, w_tile);
  const QuantizedX quantized{tile.row_count, tile.k_length, launch.k_per_split};
  Quantizer<SCALE_FORMAT == SCALE_FORMAT_BLOCK>(launch, tile, quantized).quantize_x([&] { prefetch_tiles(w_copy); });
  sync_block();
  if (!is_gemm_wave) return;  // a barrier does not wait for a wave that has ended

  FusedXCopy x_copy{quantized};
  prefetch_tiles(x_copy);
  Accumulators accumulators;
  run_mainloop(launch, tile, x_copy, w_copy, terms, shared, accumulators);
  run_epilogue(get_output(launch, tile), tile, terms, accumulators, shared.staging);
}
