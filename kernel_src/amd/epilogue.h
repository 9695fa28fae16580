// Epilogue: applies scales and bias to the MFMA accumulators, converts them and stores them with vector stores.
// The output's type and strides are run-time arguments.
#include "amd/store_direct.h"
#include "amd/store_staged.h"

DEVICE void run_epilogue(const Output& output, const WorkTile& tile, const EpilogueTerms& terms,
                         const Accumulators& accumulators, Staging& staging) {
  if constexpr (IS_DIRECT_STORE) store_direct(output, tile, terms, accumulators);
  else store_staged(output, tile, terms, accumulators, staging);
}
