// Stands in for the compiler's header, with the instructions that the kernels use written out lane
// by lane from Intel's definitions. It lets a host with only AVX2 test the other sets' tiles,
// layouts and integer sums.
#pragma once

#if defined(TAILRACE_AVXVNNI)
#include_next <immintrin.h>

#include "avxvnni_lanes.h"
#else
#include "amx_lanes.h"
#include "avx512_lanes.h"
#endif
