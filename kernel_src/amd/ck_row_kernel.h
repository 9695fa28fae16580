// A GEMM with per-tensor and per-row scales.
// Include ck_row_pipeline.h or ck_row_preshuffled_pipeline.h first.

CK_KERNEL(const Arguments) {
  SHARED Shared shared;
  const Launch launch = load_launch();
  const WorkTile tile = schedule_tile(launch);
  if (!tile.row_count) return;

  TileCopy<TILE_M> x_copy{make_x_operand(launch, tile)};
  auto w_copy = make_w_copy(launch.w_row_stride, tile);
  prefetch_tiles(x_copy, w_copy);
  const Output output = get_output(launch, tile);
  EpilogueTerms terms = load_epilogue_terms(launch, tile, SCALE_FORMAT_ROW);
  if (IS_DIRECT_STORE) terms.gather_quads();

  Accumulators accumulators;
  run_row_pipeline(tile, x_copy, w_copy, shared, accumulators);
  run_epilogue(output, tile, terms, accumulators, shared.staging);
}
