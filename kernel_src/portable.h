// Portability layer for code that both hipcc and NVRTC compile. Includes no header.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

enum FloatType { FLOAT32, BFLOAT16, FLOAT16, FLOAT8_E8M0FNU };  // the last is only for scales

#ifdef __CUDACC_RTC__

#define DEVICE __device__ __forceinline__
#define SHARED __shared__
#define KERNEL(threads, blocks_per_sm) extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm) KERNEL_NAME

DEVICE int get_thread_index() { return threadIdx.x; }
DEVICE int get_block_index() { return blockIdx.x; }
DEVICE void sync_block() { __syncthreads(); }
DEVICE u32 float_as_bits(float value) { return __float_as_uint(value); }
DEVICE float bits_as_float(u32 bits) { return __uint_as_float(bits); }

DEVICE float convert_from_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u16 convert_to_float16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

DEVICE u16 convert_to_bfloat16(float value) {
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Programmatic dependent launch: a kernel may start before the prior grid in its stream has finished, so it must not
// access global memory before wait_for_prior_grid.
DEVICE void wait_for_prior_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void launch_dependent_grids() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

#else

#define DEVICE __attribute__((device, always_inline)) inline
#define SHARED __attribute__((shared))
#define KERNEL(threads, ...) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void KERNEL_NAME

DEVICE int get_thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int get_block_index() { return __builtin_amdgcn_workgroup_id_x(); }

DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE u32 float_as_bits(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float bits_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE float convert_from_float16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE u16 convert_to_float16(float value) { return __builtin_bit_cast(u16, static_cast<_Float16>(value)); }
DEVICE u16 convert_to_bfloat16(float value) { return __builtin_bit_cast(u16, static_cast<__bf16>(value)); }

// AMD has no programmatic dependent launch: the kernels of a stream run serially.
DEVICE void wait_for_prior_grid() {}
DEVICE void launch_dependent_grids() {}

#endif

DEVICE float convert_from_bfloat16(u16 bits) { return bits_as_float(u32(bits) << 16); }

DEVICE float load_float(const void* values, i64 index, int type) {
  if (type == FLOAT32) return static_cast<const float*>(values)[index];
  const u16 bits = static_cast<const u16*>(values)[index];
  return type == BFLOAT16 ? convert_from_bfloat16(bits) : convert_from_float16(bits);
}

// e8m0 is a bare exponent. Codes 0 (2^-127, a subnormal in fp32) and 255 (NaN) need the top mantissa bit.
DEVICE float convert_from_e8m0(u32 code) { return bits_as_float(code << 23 | (code - 1 >= 254 ? 1 << 22 : 0)); }

DEVICE int get_size_shift(int type) { return type == FLOAT32 ? 2 : type != FLOAT8_E8M0FNU; }

// A narrow scale is any but FLOAT32. Loading and converting are separate, so that several loads can be in flight.
DEVICE u32 load_narrow_scale(const void* scales, i64 index, int type) {
  return type == FLOAT8_E8M0FNU ? static_cast<const u8*>(scales)[index] : static_cast<const u16*>(scales)[index];
}

DEVICE float convert_narrow_scale(u32 bits, int type) {
  if (type == FLOAT8_E8M0FNU) return convert_from_e8m0(bits);
  return type == BFLOAT16 ? convert_from_bfloat16(bits) : convert_from_float16(bits);
}

DEVICE float load_scale(const void* scales, i64 index, int type) {
  if (type == FLOAT32) return static_cast<const float*>(scales)[index];
  return convert_narrow_scale(load_narrow_scale(scales, index, type), type);
}

DEVICE void store_float(void* values, i64 index, int type, float value) {
  if (type == FLOAT32) static_cast<float*>(values)[index] = value;
  else static_cast<u16*>(values)[index] = type == BFLOAT16 ? convert_to_bfloat16(value) : convert_to_float16(value);
}
