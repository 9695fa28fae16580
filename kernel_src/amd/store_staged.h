// The epilogue's store through LDS, with up to 16 bytes per lane.
#include "amd/output.h"

// So that adjacent lanes store adjacent bytes, each wave passes MFMA converted rows at a time through its own LDS.
// An fp32 row takes two passes, unless a lane has only one quad.
constexpr int STORE_BYTES = 16;
constexpr int STAGED_BYTES = (QUADS == 1 ? 4 : 2) * WAVE_N;
constexpr int LANES_PER_ROW = STAGED_BYTES % 128 ? 4 : 8, ROWS_PER_STORE = WAVE_SIZE / LANES_PER_ROW;
using StagedRows = u8[MFMA][STAGED_BYTES + STORE_BYTES];  // padded against bank conflicts

struct alignas(16) Staging {
  StagedRows rows[THREADS / WAVE_SIZE];
  float x_scale[THREADS], w_scale[THREADS], bias[THREADS];
};

// Orders one wave's LDS accesses for the compiler. The hardware executes them in order.
DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
  __builtin_amdgcn_wave_barrier();
}

constexpr int ROW_STEPS = MFMA / ROWS_PER_STORE;

// Calls `store(step, address)` for each of this lane's rows below `row_count`. `address` is in the first of them.
template <class Function>
DEVICE void for_each_row(const Output& output, u8* address, int row_count, Function store) {
  const i64 step_bytes = ROWS_PER_STORE * output.row_bytes;
  if (ROW_STEPS > 1 && row_count >= MFMA) {
#pragma unroll
    for (int step = 0; step < ROW_STEPS; step++, address += step_bytes) store(step, address);
    return;
  }
#pragma unroll
  for (int step = 0; step < ROW_STEPS; step++, address += step_bytes)
    if (int(get_lane_index() / LANES_PER_ROW) < row_count - step * ROWS_PER_STORE) store(step, address);
  reconverge_wave();
}

// Stores `row_count` × `column_count` staged values. `row_address` is that of this lane's first row.
template <class Bits>
DEVICE void store_staged_rows(const Output& output, const StagedRows& rows, u8* row_address, int row_count,
                              u32 first_column, int column_count) {
  constexpr int SIZE = sizeof(Bits);
  constexpr int ROW_BYTES = QUADS == 1 ? WAVE_N * SIZE : STAGED_BYTES;
  constexpr int VECTOR_BYTES = QUADS == 1 ? ROW_BYTES / LANES_PER_ROW : STORE_BYTES;
  using Words = Vector<u32, VECTOR_BYTES / 4>;
  const int lane_row = get_lane_index() / LANES_PER_ROW, lane_column = get_lane_index() % LANES_PER_ROW;
  const auto get_staged = [&](int step, int offset) { return &rows[lane_row + step * ROWS_PER_STORE][offset]; };
  const int last_offset = column_count * SIZE - VECTOR_BYTES;
  sync_wave();
  if (__builtin_expect(output.column_bytes == SIZE && last_offset >= 0, 1)) {
    // A vector that would cross the last column moves left and overlaps its neighbor. That, or an odd row stride,
    // leaves it aligned only to the element size, which gfx9 supports in LDS and in global memory.
    constexpr int COLUMN_STEPS = (ROW_BYTES - 1) / (LANES_PER_ROW * VECTOR_BYTES) + 1;
    Words vectors[ROW_STEPS][COLUMN_STEPS];
    u32 offsets[COLUMN_STEPS];
#pragma unroll
    for (int i = 0; i < COLUMN_STEPS; i++) {
      offsets[i] = min_of((i * LANES_PER_ROW + lane_column) * VECTOR_BYTES, last_offset);
#pragma unroll
      for (int step = 0; step < ROW_STEPS; step++)
        vectors[step][i] = read_memory<Words, 2>(get_staged(step, offsets[i]));
    }
    for_each_row(output, row_address, row_count, [&](int step, u8* address) {
#pragma unroll
      for (int i = 0; i < COLUMN_STEPS; i++)
        write_memory<2>(address + (first_column * SIZE + offsets[i]), vectors[step][i]);
    });
  } else {
    // One iteration covers a row that is too narrow for a vector.
    constexpr int LANE_COLUMNS = VECTOR_BYTES / SIZE > LANES_PER_ROW ? 2 : 1;
#pragma nounroll
    for (int first = 0; first < column_count; first += LANE_COLUMNS * LANES_PER_ROW) {
      Bits values[ROW_STEPS][LANE_COLUMNS];
      u32 columns[LANE_COLUMNS];
#pragma unroll
      for (int i = 0; i < LANE_COLUMNS; i++) {  // lanes past the end repeat the last store
        columns[i] = min_of(first + i * LANES_PER_ROW + lane_column, column_count - 1);
#pragma unroll
        for (int step = 0; step < ROW_STEPS; step++)
          values[step][i] = read_memory<Bits>(get_staged(step, columns[i] * SIZE));
      }
      u8* first_address = advance_address(row_address, first_column + columns[0], output.column_bytes);
      for_each_row(output, first_address, row_count, [&](int step, u8* address) {
        write_memory<SIZE>(address, values[step][0]);
        if constexpr (LANE_COLUMNS > 1)
          write_memory<SIZE>(advance_address(address, columns[1] - columns[0], output.column_bytes), values[step][1]);
      });
    }
  }
  sync_wave();
}

// Converts COUNT quads to T and writes them to this lane's staged row.
template <class T, int COUNT>
DEVICE void stage_quads(const Quad* quads, StagedRows& rows) {
  Vector<T, 4> converted[COUNT];
  convert_quads(quads, converted);
  u8* address = &rows[get_lane_index() % MFMA][get_lane_index() / MFMA * 4 * sizeof(T)];
#pragma unroll
  for (int q = 0; q < COUNT; q++)
    write_memory<4 * sizeof(T)>(address + q * QUAD_STRIDE * sizeof(T), converted[q]);
}

DEVICE void apply_staged_terms(int m, const Staging& staging, Quad (&quads)[QUADS]) {
  const float x_scale = staging.x_scale[get_lane_row() + m * MFMA];
#pragma unroll
  for (int q = 0; q < QUADS; q++)
    quads[q] = apply_scales_and_bias(quads[q], x_scale, read_memory<Quad>(&staging.w_scale[get_quad_column(q)]),
                                     read_memory<Quad>(&staging.bias[get_quad_column(q)]));
}

DEVICE void store_staged(const Output& output, const WorkTile& tile, const EpilogueTerms& terms,
                         const Accumulators& accumulators, Staging& staging) {
  sync_block();  // the mainloop may still be reading this memory
  if (terms.is_present) {
    const int thread = get_thread_index();
    staging.x_scale[thread] = terms.x_scale, staging.w_scale[thread] = terms.w_scale;
    staging.bias[thread] = terms.bias.convert();
    sync_block();
  }

  StagedRows& rows = staging.rows[get_wave_index()];
  const u32 first_column = tile.column + get_wave_column();
  const int column_count = min_of<int>(WAVE_N, tile.column_count - get_wave_column());
  const u32 lane_row = tile.row + get_wave_row() + get_lane_index() / LANES_PER_ROW;
  u8* row_address = advance_address(output.base, lane_row, output.row_bytes);
#pragma unroll
  for (int m = 0; m < REPEATS_M; m++, row_address += MFMA * output.row_bytes) {
    const int row_count = tile.row_count - get_wave_row() - m * MFMA;
    if (QUADS > 1 && m && row_count <= 0) return;  // for one quad, the test costs as much as the masked store
    Quad quads[QUADS];
    get_quads(accumulators, m, quads);
    if (terms.is_present) apply_staged_terms(m, staging, quads);
    if (output.type != FLOAT32) {
      if (output.type & BFLOAT16) stage_quads<__bf16, QUADS>(quads, rows);
      else stage_quads<_Float16, QUADS>(quads, rows);
      store_staged_rows<u16>(output, rows, row_address, row_count, first_column, column_count);
      continue;
    }
    constexpr int PASS_COLUMNS = STAGED_BYTES / sizeof(float);
#pragma unroll
    for (int column = 0; column < WAVE_N; column += PASS_COLUMNS) {
      stage_quads<float, (QUADS + 1) / 2>(quads + column / QUAD_STRIDE, rows);
      store_staged_rows<u32>(output, rows, row_address, row_count, first_column + column,
                             min_of(PASS_COLUMNS, column_count - column));
    }
  }
}
