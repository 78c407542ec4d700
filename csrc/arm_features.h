/* Asks the operating system which optional instructions an Arm CPU has. On a system that cannot be
 * asked, only those that the compiler's flags promise are used. */
#include <stdbool.h>
#include <stddef.h>

#if defined(__APPLE__)
#include <sys/sysctl.h>

static inline bool read_flag(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}

#define SYSTEM_REPORTS(sysctl_name, hwcap, bit) read_flag("hw.optional.arm." sysctl_name)
#elif defined(__linux__)
#include <sys/auxv.h>
/* The bits are given by number, as older C libraries have no names for them. */
#define SYSTEM_REPORTS(sysctl_name, hwcap, bit) (getauxval(hwcap) >> (bit) & 1)
#else
#define SYSTEM_REPORTS(sysctl_name, hwcap, bit) false
#endif

static inline bool has_dotprod(void) {
#ifdef __ARM_FEATURE_DOTPROD /* as on macOS, whose version 11 has no sysctl for this */
    return true;
#else
    return SYSTEM_REPORTS("FEAT_DotProd", AT_HWCAP, 20);
#endif
}

/* The i8mm kernels use the dot product too. */
static inline bool has_i8mm(void) {
#ifdef __ARM_FEATURE_MATMUL_INT8
    return has_dotprod();
#else
    return has_dotprod() && SYSTEM_REPORTS("FEAT_I8MM", AT_HWCAP2, 13);
#endif
}
