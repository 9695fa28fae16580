// Keeps the FP8 operands that CK's pipelines carry between loop iterations packed, four per VGPR.
//
// CK stores them as a tuple of bytes, which is slow to compile. Before clang 21 each byte also gets a VGPR, and the
// mainloop spills.

constexpr int LOAD_BYTES = 16;

#ifdef __gfx950__
constexpr int BYTES_PER_MFMA_OPERAND = 32;
#else
constexpr int BYTES_PER_MFMA_OPERAND = LOAD_BYTES;  // one LDS read supplies two MFMAs
#endif

template <ck::index_t BYTE_COUNT>
struct ck::StaticBuffer<ck::AddressSpaceEnum::Vgpr, ck::f8_t, BYTE_COUNT, true> {
  static constexpr int VECTOR_BYTES = BYTES_PER_MFMA_OPERAND;
  static_assert(BYTE_COUNT % VECTOR_BYTES == 0);
  using type = ck::f8_t;
  using Bytes = Vector<u8, VECTOR_BYTES>;

  Bytes vectors[BYTE_COUNT / VECTOR_BYTES];

  template <int LANE>
  struct ByteReference {
    Bytes& vector;
    DEVICE void operator=(type value) { vector[LANE] = __builtin_bit_cast(u8, value); }
  };

  static constexpr auto GetAddressSpace() { return ck::AddressSpaceEnum::Vgpr; }
  static constexpr bool IsStaticBuffer() { return true; }
  static constexpr bool IsDynamicBuffer() { return false; }

  template <ck::index_t INDEX>
  DEVICE type operator[](ck::Number<INDEX>) const {
    return __builtin_bit_cast(type, u8{vectors[INDEX / VECTOR_BYTES][INDEX % VECTOR_BYTES]});
  }

  template <ck::index_t INDEX>
  DEVICE ByteReference<INDEX % VECTOR_BYTES> operator()(ck::Number<INDEX>) {
    return {vectors[INDEX / VECTOR_BYTES]};
  }
};
