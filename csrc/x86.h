/* What the x86 files share. With EMULATED defined, SIMDe stands in for the instructions, so that
 * a CPU that lacks them can still check the code around them. */
#include <cpuid.h>
#include <stdbool.h>
#ifdef EMULATED
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>
#define CPU_HAS(condition) true
#else
#include <immintrin.h>
#define CPU_HAS(condition) (condition)
#endif

static inline bool has_avx2(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
