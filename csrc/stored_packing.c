/* Moves a checkpoint's own codes and scales into the STORED layout of weights.h, and reads rows
 * back. No value is rounded. This is the same for every instruction set. */
#include <math.h>
#include <string.h>

#include "kernels.h"
#include "thread_pool.h"

int term_bytes(const PackedMatrix *matrix, Term term) {
    const Scheme *scheme = &matrix->scheme;
    int num_subgroups = matrix->group_size / CHUNK * subgroups_per_chunk(scheme);
    int scale_size = type_bits(scheme->scale_type) / 8;
    return (int[]){[CODES] = matrix->group_size * ceil_div(type_bits(scheme->code_type), 8),
                   [SCALES] = scale_size,
                   [OFFSETS] = scheme->has_offsets * scale_size,
                   [ZERO_POINTS] = scheme->has_zero_points,
                   [SUBGROUP_SCALES] = num_subgroups,
                   [SUBGROUP_OFFSETS] = scheme->has_offsets * num_subgroups}[term];
}

/* Copies `size` bytes from each of a panel's rows, and returns the end of the copy. */
static char *gather_columns(char *target, const char *source, size_t row_bytes, int size) {
    for (int column = 0; column < PANEL_WIDTH; column++, source += row_bytes, target += size) {
        /* A constant size makes each copy one instruction. */
        if (size == 1) memcpy(target, source, 1);
        if (size == 2) memcpy(target, source, 2);
        if (size == 4) memcpy(target, source, 4);
    }
    return target;
}

char *pack_codes(char *target, const char *codes, size_t row_bytes, NumberType type) {
    int bits = type_bits(type);
    if (bits >= 8) {
        int step = type == I8 ? 4 : bits / 8;
        for (int i = 0; i < CHUNK * bits / 8; i += step)
            target = gather_columns(target, codes + i, row_bytes, step);
        return target;
    }
    uint32_t planes[6][PANEL_WIDTH] = {0}, quads[PANEL_WIDTH];
    for (int q = 0; q < CHUNK / 4; q++) {
        gather_columns((char *)quads, codes + 4 * q, row_bytes, 4);
        for (int c = 0; c < PANEL_WIDTH; c++) {
            planes[q / 2][c] |= (quads[c] & 0x0F0F0F0F) << q % 2 * 4;
            if (type == U5) planes[4][c] |= (quads[c] >> 4 & 0x01010101) << q;
            if (type == U6) planes[4 + q / 4][c] |= (quads[c] >> 4 & 0x03030303) << q % 4 * 2;
        }
    }
    memcpy(target, planes, bits * PLANE_BYTES);
    return target + bits * PLANE_BYTES;
}

typedef struct {
    const PackedMatrix *matrix;
    const char *const *terms;
} PackJob;

static void pack_panel(const void *context, int panel) {
    const PackJob *job = context;
    const PackedMatrix *matrix = job->matrix;
    const Scheme *scheme = &matrix->scheme;
    const char *next[NUM_TERMS]; /* each term's next value in the panel's first row */
    size_t row_bytes[NUM_TERMS];
    for (Term term = 0; term < NUM_TERMS; term++) {
        row_bytes[term] = (size_t)matrix->num_groups * term_bytes(matrix, term);
        if (row_bytes[term]) next[term] = job->terms[term] + row_bytes[term] * PANEL_WIDTH * panel;
    }
    int num_chunks = matrix->group_size / CHUNK;
    char *target = group_at(matrix, panel, 0);
    for (int group_index = 0; group_index < matrix->num_groups; group_index++) {
        for (Term term = SCALES; term <= ZERO_POINTS; term++) {
            int size = term_bytes(matrix, term);
            if (!size) continue;
            target = gather_columns(target, next[term], row_bytes[term], size);
            next[term] += size;
        }
        for (int chunk = 0; chunk < num_chunks; chunk++) {
            for (Term term = SUBGROUP_SCALES; term <= SUBGROUP_OFFSETS; term++)
                for (int i = 0; row_bytes[term] && i < subgroups_per_chunk(scheme); i++)
                    target = gather_columns(target, next[term]++, row_bytes[term], 1);
            target = pack_codes(target, next[CODES], row_bytes[CODES], scheme->code_type);
            next[CODES] += term_bytes(matrix, CODES) / num_chunks;
        }
    }
}

void pack_stored_matrix(const PackedMatrix *matrix, const char *const terms[NUM_TERMS]) {
    pool_run(pack_panel, &(PackJob){matrix, terms}, matrix->num_panels);
}

/* Reads a finite number. A narrow float's bits are moved to a float32's positions, and one product
 * then corrects the exponent's bias, for subnormals too. */
static float read_float(const char *values, int index, NumberType type) {
    uint32_t bits = type == F8    ? ((const uint8_t *)values)[index]
                    : type == F32 ? ((const uint32_t *)values)[index]
                                  : ((const uint16_t *)values)[index];
    if (type == QPARAM) return qparam_scale((uint16_t)bits);
    if (type == F8) return float_from_bits(bits >> 7 << 31 | (bits & 0x7F) << 20) * 0x1p120f;
    if (type == F16) return float_from_bits(bits >> 15 << 31 | (bits & 0x7FFF) << 13) * 0x1p112f;
    return float_from_bits(type == BF16 ? bits << 16 : bits);
}

static float read_level(const char *codes, int input, int column, const Scheme *scheme) {
    NumberType type = scheme->code_type;
    if (!has_integer_codes(scheme)) return read_float(codes, input * PANEL_WIDTH + column, type);
    const uint8_t *planes = (const uint8_t *)codes + column * 4 + input % 4;
    int q = input / 4;
    if (type == I8) return (int8_t)planes[q * PLANE_BYTES];
    int code = planes[q / 2 * PLANE_BYTES] >> q % 2 * 4 & 15;
    if (type == U5) code |= (planes[4 * PLANE_BYTES] >> q & 1) << 4;
    if (type == U6) code |= (planes[(4 + q / 4) * PLANE_BYTES] >> q % 4 * 2 & 3) << 4;
    return (float)(scheme->has_levels ? scheme->levels[code] : code - scheme->zero_point);
}

void unpack_stored_row(float *out, const PackedMatrix *matrix, int row, int first, int end) {
    const Scheme *scheme = &matrix->scheme;
    NumberType type = scheme->scale_type;
    int column = row % PANEL_WIDTH, num_subgroups = subgroups_per_chunk(scheme);
    for (; first < end; first += CHUNK) {
        const char *header = group_at(matrix, row / PANEL_WIDTH, first / matrix->group_size);
        const char *chunks = header + header_bytes(scheme);
        const char *chunk = chunks + first % matrix->group_size / CHUNK * chunk_bytes(scheme);
        float scale = type == NO_TYPE ? 1 : read_float(header, column, type);
        float offset = scheme->has_offsets ? read_float(header, PANEL_WIDTH + column, type) : 0;
        float zero_point = scheme->has_zero_points ? (int8_t)chunks[column - PANEL_WIDTH] : 0;
        if (type == QPARAM) zero_point = qparam_zero_point(((const uint16_t *)header)[column]);
        for (int i = 0; i < min_int(CHUNK, end - first); i++) {
            const int8_t *subgroup =
                (const int8_t *)chunk + i * num_subgroups / CHUNK * PANEL_WIDTH + column;
            float level = read_level(chunk + subgroup_bytes(scheme), i, column, scheme);
            float weight = (level - zero_point) * (num_subgroups ? scale * subgroup[0] : scale);
            if (scheme->has_offsets)
                weight += num_subgroups ? offset * subgroup[num_subgroups * PANEL_WIDTH] : offset;
            *out++ = weight;
        }
    }
}
