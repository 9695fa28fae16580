// Adapts Composable Kernel (CK) to each clang version. Include this file before any CK header.

#if __clang_major__ < 20
// With scheduling groups, clang 19 moves LDS writes past a barrier, which is a data race (llvm-project#112781).
#define __builtin_amdgcn_sched_group_barrier(mask, size, sync_id) ((void)0)
#endif

#if __clang_major__ >= 23
// These builtins take and return ext_vector_type vectors, which lack the implicit conversions that CK relies on.
// A vector_size vector converts to any vector of the same size, so each value is cast to one.
template <class T>
__attribute__((host, device, always_inline)) inline auto make_convertible(const T& vector) {
  typedef int Convertible __attribute__((vector_size(sizeof(T))));
  return __builtin_bit_cast(Convertible, vector);
}

#define __builtin_amdgcn_raw_buffer_load_b64(...) \
  make_convertible(__builtin_amdgcn_raw_buffer_load_b64(__VA_ARGS__))
#define __builtin_amdgcn_raw_buffer_load_b128(...) \
  make_convertible(__builtin_amdgcn_raw_buffer_load_b128(__VA_ARGS__))
#define __builtin_amdgcn_raw_buffer_store_b64(data, ...) \
  __builtin_amdgcn_raw_buffer_store_b64(make_convertible(data), __VA_ARGS__)
#define __builtin_amdgcn_raw_buffer_store_b128(data, ...) \
  __builtin_amdgcn_raw_buffer_store_b128(make_convertible(data), __VA_ARGS__)

#ifdef __gfx950__
#define __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(...) \
  make_convertible(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(__VA_ARGS__))
#define __builtin_amdgcn_cvt_scalef32_pk_bf16_bf8(...) \
  make_convertible(__builtin_amdgcn_cvt_scalef32_pk_bf16_bf8(__VA_ARGS__))
#define __builtin_amdgcn_cvt_scalef32_pk_bf8_f16(...) \
  make_convertible(__builtin_amdgcn_cvt_scalef32_pk_bf8_f16(__VA_ARGS__))
#define __builtin_amdgcn_cvt_scalef32_pk_fp8_bf16(old, pair, ...) \
  __builtin_amdgcn_cvt_scalef32_pk_fp8_bf16(old, make_convertible(pair), __VA_ARGS__)
#define __builtin_amdgcn_cvt_scalef32_pk_bf8_bf16(old, pair, ...) \
  __builtin_amdgcn_cvt_scalef32_pk_bf8_bf16(old, make_convertible(pair), __VA_ARGS__)

// Some of CK's MFMA operands are brace lists, which a macro would split, so these builtins go through a function.
// Its parameters cannot be the builtin's immediates. All zeros select unscaled e4m3; any other value fails to compile.
__attribute__((device, error("jitgemm: only the unscaled e4m3 MFMA is adapted to clang 23"))) void reject_mfma_format();

#define DEFINE_E4M3_MFMA(name, builtin)                                                                          \
  template <class A, class B, class C, class... Options>                                                         \
  __attribute__((device, always_inline)) inline C name(const A& a, const B& b, C c, const Options&... options) { \
    if ((... || (options != 0))) reject_mfma_format();                                                           \
    return builtin(make_convertible(a), make_convertible(b), c, 0, 0, 0, 0, 0, 0);                               \
  }
DEFINE_E4M3_MFMA(run_mfma_16x16x128, __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4)
DEFINE_E4M3_MFMA(run_mfma_32x32x64, __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4)
#define __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4 run_mfma_16x16x128
#define __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4 run_mfma_32x32x64
#endif
#endif
