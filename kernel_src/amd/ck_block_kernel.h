// A GEMM with group and block scales.
// Include ck_block_pipeline.h or ck_block_preshuffled_pipeline.h first.

constexpr bool LOADS_BIAS_LATE = TILE_N > 128;  // on gfx950, such a tile's mainloop uses every register

CK_KERNEL(const Arguments) {
  SHARED Shared shared;
  const Launch launch = load_launch();
  const WorkTile tile = schedule_tile(launch);
  if (!tile.row_count) return;

  EpilogueTerms terms;
  Accumulators accumulators;
  dispatch_scale_access(launch, [&](ScaleAccess access) __attribute__((always_inline)) {
    TileCopy<TILE_M> x_copy{make_x_operand(launch, tile)};
    auto w_copy = make_w_copy(launch.w_row_stride, tile);
    prefetch_tiles(x_copy, w_copy);
    if (!LOADS_BIAS_LATE) terms = load_epilogue_terms(launch, tile, SCALE_FORMAT_BLOCK);
    const BlockScales scales = make_block_scales(access, launch, tile, get_scale_column(tile));
    run_block_pipeline(tile, x_copy, w_copy, scales, shared, accumulators);
    if (LOADS_BIAS_LATE) terms = load_epilogue_terms(launch, tile, SCALE_FORMAT_BLOCK);
  });
  run_epilogue(get_output(launch, tile), tile, terms, accumulators, shared.staging);
}
