// Quantizes a workgroup's K range of a 16-bit x into LDS, with the bits of quantize.cpp. The mainloop then copies its
// tiles of x from there. Mirrors jitgemm/backends/amd/fusion.py.
#include "amd/wave_layout.h"
#include "quantize_math.h"

enum Quantization { NONE, DYNAMIC, STATIC };  // of x; for DYNAMIC, the x_scale operand is the upper bound of amax

constexpr float FP8_LIMIT = NATIVE_FNUZ ? 224.0f : 448.0f;
constexpr int QUANTIZER_WAVES = QUANTIZER_THREADS / WAVE_SIZE;
constexpr int K_PER_WAVE = WAVE_SIZE * VECTOR_SIZE, BATCH_VECTORS = 8;

using HalfVector = Vector<u32, VECTOR_SIZE / 2>;  // bf16 or fp16 values

extern SHARED __attribute__((aligned(16))) u8 dynamic_shared[];

// Each row of the dynamic LDS holds the FP8 values and 16 zero bytes, then the scales and a zero.
struct QuantizedX {
  int row_count, k_length, k_per_split;

  DEVICE u8* get_values(int row) const { return dynamic_shared + row * (k_per_split + u32(k_per_split) / 16 + 32); }
  DEVICE float* get_scales(int row) const { return reinterpret_cast<float*>(get_values(row) + k_per_split + 16); }
  DEVICE int count_blocks() const { return u32(k_length + SCALE_BLOCK - 1) / SCALE_BLOCK; }

  // As Operand::load, except that rows past the end repeat the last row.
  DEVICE Vector<u32, 4> load(int row, int k, int row_offset) const {
    return read_memory<Vector<u32, 4>>(get_values(min_of(row + row_offset, row_count - 1)) + min_of(k, k_length));
  }
};

// IS_GROUPED selects one scale per SCALE_BLOCK values instead of one per row.
template <bool IS_GROUPED>
class Quantizer {
 public:
  // With fewer rows than waves, several waves share a row, interleaved in steps of K_PER_WAVE values.
  DEVICE Quantizer(const Launch& launch, const WorkTile& tile, const QuantizedX& output)
      : launch(launch), tile(tile), output(output) {
    static_assert(QUANTIZER_WAVES == 4);
    const int wave = __builtin_amdgcn_readfirstlane(u32(get_thread_index()) / WAVE_SIZE);
    const int row_shift = min_of(tile.row_count - 1, 2);
    first_row = wave & (1 << row_shift) - 1, index_in_row = wave >> row_shift;
    waves_per_row = QUANTIZER_WAVES >> row_shift;
  }

  // Calls `issue_loads()` once, at a point where the quantization overlaps those loads and does not wait for them.
  // The caller must synchronize the workgroup before it reads the output.
  template <class Function>
  DEVICE void quantize_x(Function issue_loads) {
    // Every other load precedes the caller's, because loads complete in order.
    if (is_static) {
      copy_static_scales();
    } else {
      upper_bound = load_gemm(launch).load_x_scale(0, 0);
      if constexpr (!IS_GROUPED) store_partial_amax();
    }
    wait_for_loads();
    if (!IS_GROUPED || is_static) sync_block();

    int row = first_row, k = index_in_row * K_PER_WAVE;
    load_batch(row, tile.k_start, tile.k_length, k);
    issue_loads();
    while (row < tile.row_count) {
      quantize_batch(row, k);
      if ((k += BATCH_VECTORS * get_k_step()) >= tile.k_length) {
        if (index_in_row == 0) store_padding(row);
        row += QUANTIZER_WAVES, k = index_in_row * K_PER_WAVE;
      }
      if (row >= tile.row_count) break;
      load_batch(row, tile.k_start, tile.k_length, k);
      wait_for_loads();  // or the first batch would need the same wait counts, which cover the caller's loads
    }
  }

 private:
  const Launch& launch;
  const WorkTile& tile;
  const QuantizedX& output;
  const bool is_static = get_arguments().quantization == STATIC, is_bfloat16 = get_arguments().out_type == BFLOAT16;
  int first_row, index_in_row, waves_per_row;
  float upper_bound = 0.0f;
  HalfVector batch[BATCH_VECTORS];

  DEVICE int get_k_step() const { return waves_per_row * K_PER_WAVE; }

  // Loads from the range of `k_length` values at `k_start`. Values past it, and rows past the end, load as zeros.
  DEVICE void load_batch(int row, u32 k_start, int k_length, int k) {
    const u8* base = tile.x + 2 * (row * launch.x_row_stride + k_start);
    const auto buffer = make_buffer(base, row < tile.row_count ? 2 * k_length : 0);
    const u32 offset = 2 * (k + get_lane_index() * VECTOR_SIZE);
#pragma unroll
    for (int i = 0; i < BATCH_VECTORS; i++)
      batch[i] = __builtin_amdgcn_raw_buffer_load_b128(buffer, offset + 2 * i * get_k_step(), 0, 0);
  }

  DEVICE float convert_to_float(u16 bits) const {
    return is_bfloat16 ? convert_from_bfloat16(bits) : convert_from_float16(bits);
  }

  // A magnitude's key is its bits plus this offset, as a signed 16-bit integer. Only a NaN's key is negative.
  using Keys = Vector<short, 2>;
  DEVICE u32 get_key_offset() const { return 0x7fff - (is_bfloat16 ? 0x7f80 : 0x7c00); }

  DEVICE Keys update_max_keys(Keys keys, HalfVector vector) const {
#pragma unroll
    for (int i = 0; i < VECTOR_SIZE / 2; i++) {
      const u32 sums = (vector[i] & 0x7fff7fff) + get_key_offset() * 0x10001;  // neither half carries
      keys = __builtin_elementwise_max(keys, __builtin_bit_cast(Keys, sums));
    }
    return keys;
  }

  DEVICE float reduce_amax(Keys keys, int lane_count) const {
    return reduce_max_over_lanes(convert_to_float(max_u32(keys.x, keys.y) - get_key_offset()), lane_count);
  }

  // A row's amax covers all of K, even with split-K. Each wave's part goes after the row's scale.
  DEVICE void store_partial_amax() {
    for (int row = first_row; row < tile.row_count; row += QUANTIZER_WAVES) {
      Keys keys = get_key_offset();
      for (int k = index_in_row * K_PER_WAVE; k < launch.padded_k; k += BATCH_VECTORS * get_k_step()) {
        load_batch(row, 0, launch.padded_k, k);
        wait_for_loads();  // or each load would move into its branch, and their latencies would add up
#pragma unroll
        for (int i = 0; i < BATCH_VECTORS && k + i * get_k_step() < launch.padded_k; i++)
          keys = update_max_keys(keys, batch[i]);
      }
      output.get_scales(row)[1 + index_in_row] = reduce_amax(keys, WAVE_SIZE);
    }
  }

  // A row's one scale goes where its partial amax would.
  DEVICE void copy_static_scales() const {
    const int count = IS_GROUPED ? output.count_blocks() : 1, first_block = IS_GROUPED ? tile.k_start / SCALE_BLOCK : 0;
    for (int i = get_thread_index(); i < tile.row_count * count; i += QUANTIZER_THREADS) {
      const int row = u32(i) / count, block = i - row * count;
      output.get_scales(row)[IS_GROUPED ? block : 1] = load_gemm(launch).load_x_scale(0, row, first_block + block);
    }
    reconverge_wave();
  }

  DEVICE float get_row_scale(int row) const {
    if (is_static) return output.get_scales(row)[1];
    const float partial_amax = output.get_scales(row)[1 + (get_lane_index() & waves_per_row - 1)];
    return compute_scale(reduce_max_over_lanes(partial_amax, QUANTIZER_WAVES), upper_bound, FP8_LIMIT);
  }

  DEVICE float get_group_scale(int row, int k, HalfVector vector) const {
    if (is_static) return output.get_scales(row)[u32(min_of(k, tile.k_length - 1)) / SCALE_BLOCK];
    const float amax = reduce_amax(update_max_keys(get_key_offset(), vector), SCALE_BLOCK / VECTOR_SIZE);
    return compute_scale(amax, upper_bound, FP8_LIMIT);
  }

  DEVICE void quantize_batch(int row, int first_k) const {
    const auto make_divisor = [](float scale) { return Divisor{scale, 1.0f / scale}; };
    Divisor divisor;
    if constexpr (!IS_GROUPED) {
      divisor = make_divisor(get_row_scale(row));
      if (index_in_row == 0) output.get_scales(row)[0] = divisor.value;
    }
#pragma unroll
    for (int i = 0; i < BATCH_VECTORS && first_k + i * get_k_step() < tile.k_length; i++) {
      const int k = first_k + i * get_k_step() + get_lane_index() * VECTOR_SIZE;
      if constexpr (IS_GROUPED) divisor = make_divisor(get_group_scale(row, k, batch[i]));
      if (k < tile.k_length) {
        if constexpr (IS_GROUPED) output.get_scales(row)[u32(k) / SCALE_BLOCK] = divisor.value;
        store_quantized(batch[i], divisor, output.get_values(row) + k);
      }
      reconverge_wave();
    }
  }

  DEVICE void store_quantized(HalfVector vector, Divisor divisor, u8* destination) const {
    if (__builtin_expect(divisor.supports_fast_division(), true)) {
      using Floats = Vector<float, VECTOR_SIZE>;
      Floats converted = __builtin_convertvector(__builtin_bit_cast(Vector<__bf16, VECTOR_SIZE>, vector), Floats);
      if (!is_bfloat16) {
        reconverge_wave();  // keeps this a branch
        converted = __builtin_convertvector(__builtin_bit_cast(Vector<_Float16, VECTOR_SIZE>, vector), Floats);
      }
      float values[VECTOR_SIZE];
#pragma unroll
      for (int i = 0; i < VECTOR_SIZE; i++) values[i] = converted[i];
      const Fp8Vector bytes = divisor.quantize_vector(values, FP8_LIMIT);
      write_memory<VECTOR_SIZE>(destination, __builtin_bit_cast(u64, bytes));
      return;
    }
#pragma nounroll
    for (int i = 0; i < VECTOR_SIZE; i += 2, vector = vector.yzwx) {
      const float low = convert_to_float(vector.x) / divisor.value;
      const float high = convert_to_float(vector.x >> 16) / divisor.value;
      write_memory<2>(destination + i, u16(convert_to_native_fp8(low, high, FP8_LIMIT)));
    }
  }

  DEVICE void store_padding(int row) const {
    write_memory<16>(output.get_values(row) + tile.k_length, Vector<u32, 4>(0));
    if constexpr (IS_GROUPED) output.get_scales(row)[output.count_blocks()] = 0.0f;
  }
};
