// Copies MFMA operands from LDS to registers, with the reads of CK's ThreadwiseTensorSliceTransfer_v4. That class is
// slow to compile, and it spends several instructions on each address.
#include "amd/ck_registers.h"

#include <ck/tensor_operation/gpu/thread/threadwise_tensor_slice_transfer.hpp>

// `View` is a SharedOperand's, indexed by (repeat, wave, MFMA row, k).
template <class SourceType, class DestinationType, class View, class Registers, class Lengths, class Order,
          int... WIDTHS>
struct OperandRead {
  using Owner = typename View::Owner;
  const u32 row, load;

  template <class Index>
  DEVICE OperandRead(const Index& origin)
      : row(origin[ck::Number<1>{}] * Owner::WAVE_ROWS + origin[ck::Number<2>{}]),
        load(u32(origin[ck::Number<3>{}]) / LOAD_BYTES) {}

  template <class Step, class Source, class Origin, class Destination>
  DEVICE void Run(const View&, Step, const Source& source, const Registers&, Origin, Destination& destination) const {
    constexpr int REPEAT = Step{}[ck::Number<0>{}], FIRST_LOAD = Step{}[ck::Number<3>{}] / LOAD_BYTES;
    static_assert(Lengths::Back() == BYTES_PER_MFMA_OPERAND);
    const u8* base = reinterpret_cast<const u8*>(source.p_data_) + REPEAT * MFMA * Owner::ROW_STRIDE;
    const auto read_vector = [&](int i) {
      return read_memory<Vector<u32, 4>>(base + Owner::get_offset(row, load, FIRST_LOAD + i));
    };
    Vector<u32, BYTES_PER_MFMA_OPERAND / 4> words;
#ifdef __gfx950__
    words.lo = read_vector(0), words.hi = read_vector(1);
#else
    words = read_vector(0);
#endif
    constexpr int INDEX = Registers{}.CalculateOffset(Origin{}) / BYTES_PER_MFMA_OPERAND;
    destination.vectors[INDEX] = __builtin_bit_cast(typename Destination::Bytes, words);
  }
};

// CK's class cannot be partially specialized, so the pipeline headers that follow see this name instead.
#define ThreadwiseTensorSliceTransfer_v4 OperandRead
