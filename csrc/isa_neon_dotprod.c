/* NEON with the int8 dot product: Apple's M1, Graviton 2, the Raspberry Pi 5 and later. */
#if defined(__aarch64__)
#define GCC_FEATURES "+dotprod"
#define CLANG_FEATURES "dotprod"
#include "arm.h"
#include "arm_dotprod.h"

#include "generic/all_kernels.h"
END_TARGET

const Kernels neon_dotprod_kernels = KERNEL_TABLE("neon-dotprod", has_dotprod);
#endif
