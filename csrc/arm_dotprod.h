/* The product of bytes with `sdot`. It is in assembly, as Clang before version 16 declares the
 * intrinsics only if the whole file is compiled for such a CPU. */

/* GCC moves all of a span's loads to its start and spills the accumulators, unless the products are
 * volatile. Clang needs no such help, and would repeat every load after a volatile statement. */
#ifdef __clang__
#define ORDERED_ASM __asm__
#else
#define ORDERED_ASM __asm__ volatile
#endif

#define SDOT_BY_LANE(lane) \
    ORDERED_ASM("sdot %0.4s, %1.16b, %2.4b[" #lane "]" : "+w"(sums) : "w"(codes), "w"(inputs))

/* Four quads come from one load, which the compiler shares among their calls. */
#define HAS_DOT_BY_LANE
INLINE Ints dot_quad_at(Ints sums, Ints codes, const int8_t *values, const int q, CodeRange range) {
    (void)range;
    int8x16_t inputs = vld1q_s8(values + q / 4 * 16);
    if (q % 4 == 0) SDOT_BY_LANE(0);
    if (q % 4 == 1) SDOT_BY_LANE(1);
    if (q % 4 == 2) SDOT_BY_LANE(2);
    if (q % 4 == 3) SDOT_BY_LANE(3);
    return sums;
}

INLINE Ints dot_quads(Ints sums, Ints codes, Ints inputs, CodeRange range) {
    (void)range;
    ORDERED_ASM("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(inputs));
    return sums;
}
