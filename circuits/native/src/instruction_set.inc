// Compiles all the kernels for one instruction set. The including file defines ADJOINT_NAME,
// ADJOINT_VECTOR_BYTES and, unless it is the baseline, ADJOINT_TARGET.
//
// Headers come before the target is raised, and the kernels have internal linkage, so the linker
// can never pick a copy of shared code that the processor cannot run.
#include <algorithm>
#include <complex>
#include <cstdint>
#include <utility>

#include "bits.h"
#include "kernels.h"
#include "memory.h"

#define ADJOINT_PRAGMA_TEXT(text) _Pragma(#text)
#define ADJOINT_PRAGMA(text) ADJOINT_PRAGMA_TEXT(text)

#if defined(ADJOINT_TARGET) && defined(__clang__)
ADJOINT_PRAGMA(clang attribute push(__attribute__((target(ADJOINT_TARGET))), apply_to = function))
#elif defined(ADJOINT_TARGET)
#pragma GCC push_options
ADJOINT_PRAGMA(GCC target(ADJOINT_TARGET))
#endif

namespace adjoint {
namespace {

#include "simd.inc"

#include "cell_mover.inc"
#include "pair_passes.inc"
#include "pauli_words.inc"
#include "rotation_passes.inc"
#include "table_passes.inc"

#include "crossed_passes.inc"
#include "tiles.inc"

#include "tangent_tiles.inc"

template <class T, class Words>
constexpr PauliKernels<T> kPauliKernels = {Words::apply, Words::overlap, Words::recur};

template <class T, int W = ADJOINT_VECTOR_BYTES / sizeof(T)>
constexpr Kernels<T> kKernels = {
    W,
    {forward_tile<Tile, T, W>, backward_tile<Tile, T, W>},
    {forward_tile<TangentTile, T, W>, backward_tile<TangentTile, T, W>},
    kPauliKernels<T, PauliWords<T, W, kBlockVectors>>,
    kPauliKernels<T, PauliWords<T, 2, 1>>,
};

}  // namespace

const InstructionSet ADJOINT_NAME = {kKernels<float>, kKernels<double>};

}  // namespace adjoint

#if defined(ADJOINT_TARGET) && defined(__clang__)
#pragma clang attribute pop
#elif defined(ADJOINT_TARGET)
#pragma GCC pop_options
#endif
