// wgmma wrappers: a warpgroup multiplies a 64×32 FP8 operand A by an N×32 operand B on the tensor cores.
//
// Lane l of warp v holds, in accumulators[4j] to accumulators[4j + 3], columns 8j + 2(l % 4) and the next, first of
// row 16v + l / 4 and then of that row + 8.
#include "hopper/ptx.h"

// An operand is rows of 128 bytes in shared memory, in TMA's swizzled layout. The low half of its matrix descriptor is
// the address in units of 16 bytes. The high half encodes the 128-byte swizzle and a stride of 1024 bytes per 8 rows.
constexpr int DESCRIPTOR_UNIT = 16;
#define DESCRIPTOR_HIGH "0x40000040"

DEVICE u32 make_wgmma_descriptor(const void* operand) {
  return get_shared_address(operand) % 0x40000 / DESCRIPTOR_UNIT;
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Prevents the compiler from moving a use of the accumulators across wgmma_wait.
template <int COUNT>
DEVICE void fence_operands(float (&accumulators)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(accumulators[i])::"memory");
}

// Inline assembly must list every register. The inputs are declared read-write so that they are operands %0 to %2.
#define FRAGMENT(i) \
  "+f"(accumulators[i]), "+f"(accumulators[i + 1]), "+f"(accumulators[i + 2]), "+f"(accumulators[i + 3])
#define REGISTERS_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define REGISTERS_32 REGISTERS_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define REGISTERS_48 REGISTERS_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define REGISTERS_64 REGISTERS_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define REGISTERS_80 REGISTERS_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define REGISTERS_96 REGISTERS_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define REGISTERS_104 REGISTERS_96 ", %51, %52, %53, %54"
#define REGISTERS_112 REGISTERS_104 ", %55, %56, %57, %58"
#define REGISTERS_128 REGISTERS_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define REGISTERS_144 REGISTERS_128 ", %67, %68, %69, %70, %71, %72, %73, %74"
#define REGISTERS_160 REGISTERS_144 ", %75, %76, %77, %78, %79, %80, %81, %82"
#define REGISTERS_176 REGISTERS_160 ", %83, %84, %85, %86, %87, %88, %89, %90"
#define REGISTERS_192 REGISTERS_176 ", %91, %92, %93, %94, %95, %96, %97, %98"
#define OPERANDS_16 FRAGMENT(0), FRAGMENT(4)
#define OPERANDS_32 OPERANDS_16, FRAGMENT(8), FRAGMENT(12)
#define OPERANDS_48 OPERANDS_32, FRAGMENT(16), FRAGMENT(20)
#define OPERANDS_64 OPERANDS_48, FRAGMENT(24), FRAGMENT(28)
#define OPERANDS_80 OPERANDS_64, FRAGMENT(32), FRAGMENT(36)
#define OPERANDS_96 OPERANDS_80, FRAGMENT(40), FRAGMENT(44)
#define OPERANDS_104 OPERANDS_96, FRAGMENT(48)
#define OPERANDS_112 OPERANDS_104, FRAGMENT(52)
#define OPERANDS_128 OPERANDS_112, FRAGMENT(56), FRAGMENT(60)
#define OPERANDS_144 OPERANDS_128, FRAGMENT(64), FRAGMENT(68)
#define OPERANDS_160 OPERANDS_144, FRAGMENT(72), FRAGMENT(76)
#define OPERANDS_176 OPERANDS_160, FRAGMENT(80), FRAGMENT(84)
#define OPERANDS_192 OPERANDS_176, FRAGMENT(88), FRAGMENT(92)

#define DEFINE_WGMMA(N)                                                                                        \
  DEVICE void wgmma_async(float (&accumulators)[N / 2], u32 a_descriptor, u32 b_descriptor, u32 accumulate) {  \
    asm volatile("{ .reg .b64 a, b; .reg .pred p; setp.ne.u32 p, %2, 0;"                                       \
                 "mov.b64 a, {%0, " DESCRIPTOR_HIGH "}; mov.b64 b, {%1, " DESCRIPTOR_HIGH "};"                 \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" REGISTERS_##N "},"               \
                 " a, b, p, 1, 1; }"                                                                           \
                 : "+r"(a_descriptor), "+r"(b_descriptor), "+r"(accumulate), OPERANDS_##N);                    \
  }

DEFINE_WGMMA(16)
DEFINE_WGMMA(32)
DEFINE_WGMMA(48)
DEFINE_WGMMA(64)
DEFINE_WGMMA(80)
DEFINE_WGMMA(96)
DEFINE_WGMMA(104)
DEFINE_WGMMA(112)
DEFINE_WGMMA(128)
DEFINE_WGMMA(144)
DEFINE_WGMMA(160)
DEFINE_WGMMA(176)
DEFINE_WGMMA(192)
