// The arguments of every AMD GEMM kernel. Mirrors jitgemm/backends/amd/arguments.py.
#include "gemm.h"

#if !__has_builtin(__builtin_amdgcn_raw_buffer_load_b128)
#error "jitgemm: this hipcc's clang is too old to have the buffer builtins"
#endif

// Fuses a multiply and an add exactly where one expression has both. By default the optimizer decides, differently for
// each tile and each copy of a mainloop, which would change the results' bits.
#pragma clang fp contract(on)

constexpr int WAVE_SIZE = 64;
constexpr int SCALE_BLOCK = 128;

template <class T, int LENGTH>
using Vector = T __attribute__((ext_vector_type(LENGTH)));

template <class T>
DEVICE T min_of(T a, T b) { return a < b ? a : b; }

template <class T, int ALIGNMENT = sizeof(T)>
DEVICE T read_memory(const void* address) {
  typedef T Aligned __attribute__((aligned(ALIGNMENT), may_alias));
  return *static_cast<const Aligned*>(address);
}

template <int ALIGNMENT, class T>
DEVICE void write_memory(void* address, T value) {
  typedef T Aligned __attribute__((aligned(ALIGNMENT), may_alias));
  *static_cast<Aligned*>(address) = value;
}

// Emits no instruction. It keeps the compiler from merging the end of a divergent region with the uniform branch that
// follows, which would make that branch, and every value that it selects, divergent too.
DEVICE void reconverge_wave() { __builtin_amdgcn_wave_barrier(); }

// The linear workgroup index spans grid axes x and y, because one axis holds only 2^32 threads. z is the batch index.
constexpr int GRID_WIDTH = 1 << 22;
DEVICE u32 get_workgroup_index() { return __builtin_amdgcn_workgroup_id_y() * GRID_WIDTH + get_block_index(); }
DEVICE int get_batch_index() { return __builtin_amdgcn_workgroup_id_z(); }

enum ScaleFormat { SCALE_FORMAT_ROW, SCALE_FORMAT_BLOCK };

// How a kernel loads the scales.
enum ScaleAccess {
  ANY_LAYOUT,    // any type and strides
  FP32_SCALARS,  // both are fp32, with offsets below 2^31 bytes
  FP32_VECTORS,  // the same, and one load fetches a row's two block scales of a K tile, as in upstream CK
};

// A dense GEMM with one row tile, as in decoding. Its grid is (column tile, split) instead of linear.
constexpr int SINGLE_ROW_TILE = MASKED + 1;

// Division by a host-computed reciprocal, exact for dividends below 2^31.
struct FastDivisor {
  u32 multiplier, shift;

  DEVICE u32 divide(u32 dividend) const { return u32(u64(2 * dividend) * multiplier >> 32) >> shift; }
};

// What every workgroup needs, in 128 bytes. Its output is `out`, or the workspace if `splits` is above 1.
struct LaunchParameters {
  i64 x_group_stride, w_group_stride;
  i64 output_row_bytes, output_matrix_bytes, output_column_bytes;
  FastDivisor by_column_tiles, by_tiles_per_row_tile;
  int mode;  // a Mode, or SINGLE_ROW_TILE
  int m, n, padded_k, k_per_split;
  int row_tiles, column_tiles, splits;  // in grouped mode, row_tiles is an upper bound over all group sizes
  u32 x_row_stride, w_row_stride;
  int output_type, adds_bias;  // for split-K, the reduce kernel adds the bias
  int scale_access;  // a ScaleAccess; the fields below are not set for ANY_LAYOUT
  u32 x_scale_row_shift, x_scale_row_bytes, x_scale_column_bytes, w_scale_row_bytes, w_scale_column_bytes;
};

struct Arguments : Gemm {
  i64 scale_format;  // a ScaleFormat
  i64 quantization;  // a Quantization of fused_quantizer.h
  LaunchParameters parameters;
};

// Each access is a scalar load at that point, so it suits the fields that few calls need.
template <class T = Arguments>
DEVICE const T& get_arguments() { return *(const T*)__builtin_amdgcn_kernarg_segment_ptr(); }

// A pointer to global memory. A plain pointer that is copied as an integer would be accessed with flat instructions.
struct GlobalPointer {
  u64 address;

  DEVICE operator u8*() const { return (u8*)(__attribute__((address_space(1))) u8*)address; }
  DEVICE u8* operator+(u32 offset) const { return static_cast<u8*>(*this) + offset; }
};

struct LaunchPointers {  // the first fields of Gemm
  GlobalPointer x, w, x_scale, w_scale, bias, out, group_sizes, workspace;
};

struct Launch : LaunchPointers, LaunchParameters {
  float x_scale_value, w_scale_value;
};

// The load is volatile, or the compiler would split it and sink each part to its use, with a wait of its own.
template <int WORD_COUNT>
DEVICE Vector<u32, WORD_COUNT> load_argument_words(int offset) {
  typedef Vector<u32, WORD_COUNT> Words __attribute__((aligned(4)));
  using Constant = __attribute__((address_space(4))) const u8;
  const Constant* address = (Constant*)__builtin_amdgcn_kernarg_segment_ptr() + offset;
  return *(__attribute__((address_space(4))) const volatile Words*)address;
}

// Loads everything that a typical call needs, with one wait.
DEVICE Launch load_launch() {
  constexpr int OFFSET = sizeof(Arguments) - sizeof(LaunchParameters);
  const Vector<u32, 16> parameters[] = {load_argument_words<16>(OFFSET), load_argument_words<16>(OFFSET + 64)};
  const auto pointers = __builtin_bit_cast(LaunchPointers, load_argument_words<16>(0));
  const Vector<u32, 2> values = load_argument_words<2>(sizeof(LaunchPointers));
  return {pointers, __builtin_bit_cast(LaunchParameters, parameters), bits_as_float(values.x), bits_as_float(values.y)};
}

// All of the GEMM's arguments. The compiler would take the pointers from `launch` anyway, but as flat addresses.
DEVICE Gemm load_gemm(const Launch& launch) {
  Gemm gemm = get_arguments();
  gemm.x_scale = launch.x_scale, gemm.w_scale = launch.w_scale;
  gemm.out = launch.out, gemm.group_sizes = launch.group_sizes;
  return gemm;
}
