// Loops that find the hardware's limits. They share no code with Berth's kernels.

#include <stddef.h>
#include <stdint.h>

typedef uint64_t CacheLine __attribute__((vector_size(64)));

// Reads `bytes` as several sequential streams, since one stream may not keep enough reads in flight.
// Each stream prefetches `ahead` bytes in front of itself, unless that is 0.
uint64_t read_memory(const char *data, size_t bytes, size_t streams, size_t ahead) {
    // An odd number of lines keeps the streams in different cache sets.
    size_t stream_bytes = ((bytes / streams / 64 - 1) | 1) * 64;
    CacheLine sum = {0};
    for (size_t offset = 0; offset < stream_bytes; offset += 64) {
        for (size_t stream = 0; stream < streams; stream++) {
            const char *line = data + stream * stream_bytes + offset;
            if (ahead) __builtin_prefetch(line + ahead);
            sum ^= *(const CacheLine *)line;
        }
    }
    return sum[0] ^ sum[1] ^ sum[2] ^ sum[3] ^ sum[4] ^ sum[5] ^ sum[6] ^ sum[7];
}

#ifdef __x86_64__

// Issues one instruction on registers, with twelve destinations so that none waits for another.
// Returns the number of int8 multiply-adds.
#define MULTIPLY_ADD_LOOP(name, instruction, kind, vector_bytes)                          \
    uint64_t name(uint64_t rounds) {                                                      \
        for (uint64_t round = 0; round < rounds; round++)                                 \
            __asm__ volatile(".irp sum,0,1,2,3,4,5,6,7,8,9,10,11\n" instruction " %%" kind \
                             "14, %%" kind "15, %%" kind "\\sum\n.endr" ::                \
                                 : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", \
                                   "xmm7", "xmm8", "xmm9", "xmm10", "xmm11");             \
        __asm__ volatile("vzeroupper");                                                   \
        return rounds * 12 * vector_bytes;                                                \
    }

MULTIPLY_ADD_LOOP(multiply_add_avx512_vnni, "vpdpbusd", "zmm", 64)
MULTIPLY_ADD_LOOP(multiply_add_avx_vnni, "%{vex%} vpdpbusd", "ymm", 32)
// A real product must also widen and add up these 16-bit sums, so it cannot reach this rate.
MULTIPLY_ADD_LOOP(multiply_add_avx2, "vpmaddubsw", "ymm", 32)

#endif
