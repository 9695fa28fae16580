// The epilogue's store from registers, with one quad per lane.
#include "amd/output.h"

template <class T>
DEVICE void store_quads(const Output& output, const WorkTile& tile, const Quad (&quads)[QUADS]) {
  Vector<T, 4> converted[QUADS];
  convert_quads(quads, converted);
  const bool has_row = get_lane_row() < tile.row_count;
  u8* address = advance_address(output.base, tile.row + get_lane_row(), output.row_bytes);
  address = advance_address(address, tile.column + get_quad_column(0), output.column_bytes);
  const u32 vector_columns = output.column_bytes == sizeof(T) ? tile.column_count & ~3 : 0;
#pragma unroll
  for (int q = 0; q < QUADS; q++)  // gfx9 supports unaligned global accesses
    if (has_row & get_quad_column(q) < vector_columns)
      write_memory<sizeof(T)>(address + q * QUAD_STRIDE * sizeof(T), converted[q]);
  reconverge_wave();
  if (vector_columns == tile.column_count) return;

  // The remaining values go one at a time: the last quad's if N is not a multiple of four, or all if they are strided.
#pragma unroll
  for (int q = 0; q < QUADS; q++, address += QUAD_STRIDE * output.column_bytes) {
    const u32 last = tile.column_count - 1 - get_quad_column(q);  // wraps for a quad past the end
    if (has_row & last < tile.column_count - vector_columns) {
      write_memory<sizeof(T)>(address, T(converted[q][0]));
#pragma unroll
      for (int i = 1; i < 4 && i <= last; i++)
        write_memory<sizeof(T)>(address + i * output.column_bytes, T(converted[q][i]));
    }
  }
  reconverge_wave();
}

DEVICE void store_direct(const Output& output, const WorkTile& tile, EpilogueTerms terms,
                         const Accumulators& accumulators) {
  Quad quads[QUADS];
  get_quads(accumulators, 0, quads);
  if (terms.is_present) {
    if (!terms.is_gathered) terms.gather_quads();
#pragma unroll
    for (int q = 0; q < QUADS; q++)
      quads[q] = apply_scales_and_bias(quads[q], terms.x_scale, terms.w_scale_quads[q], terms.bias_quads[q]);
  }
  if (output.type & BFLOAT16) store_quads<__bf16>(output, tile, quads);
  else if (output.type & FLOAT16) store_quads<_Float16>(output, tile, quads);
  else store_quads<float>(output, tile, quads);
}
