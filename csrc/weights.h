/* The layouts of packed weight matrices, and the functions that write and read them.
 *
 * A packed matrix is [panels][groups]. A panel is PANEL_WIDTH outputs, which are its columns, and a
 * quantization group is `group_size` inputs. Both axes are padded with zeros. No layout depends on
 * the instruction set. */
#ifndef BERTH_WEIGHTS_H
#define BERTH_WEIGHTS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define PANEL_WIDTH 32     /* output columns that are packed together */
#define CHUNK 32           /* inputs that are packed together; a group is one or more chunks */
#define ROTATION_SIZE 64   /* inputs that one Hadamard transform mixes */

/* One group of a FLOAT32 panel is float [group_size][PANEL_WIDTH]. A STORED matrix has codes and
 * scales, as its `Scheme` describes them: the checkpoint's own, or Berth's int8 or int4. */
typedef enum { FLOAT32, STORED } WeightFormat;

/* QPARAM is the scale type of Berth's int4. Of its 16 bits, the top ten are a scale, with five bits
 * of exponent and five of fraction, and the low six are four times a zero point. Shifting the scale
 * to a float's bit positions and adding QPARAM_BIAS gives that float. */
typedef enum { U4, U5, U6, I8, F8, F16, BF16, F32, QPARAM, NO_TYPE } NumberType;
#define QPARAM_BIAS (103u << 23)

static inline int type_bits(NumberType type) {
    return (int[]){4, 5, 6, 8, 8, 16, 16, 32, 16, 0}[type];
}

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float qparam_scale(uint16_t qparam) {
    return float_from_bits(((uint32_t)(qparam >> 6) << 18) + QPARAM_BIAS);
}

static inline float qparam_zero_point(uint16_t qparam) { return (float)(qparam & 63) / 4; }

/* The fields of `WeightScheme` in checkpoints/schemes.py, which defines a weight's value.
 *
 * One group of a panel is a header and then its chunks. Each of these terms, if the scheme has it,
 * is one value for each column:
 *   header: the scale, the offset, the zero point
 *   chunk:  the scale of each of its subgroups, the offset of each, and then the codes
 *
 * Float codes are [CHUNK][PANEL_WIDTH]. Integer codes are in planes of [PANEL_WIDTH][4] bytes, so
 * that a 32-bit lane holds a quad: four consecutive inputs of one column. A chunk has eight quads.
 *   I8:          plane q is quad q.
 *   U4, U5, U6:  nibble q % 2 of plane q / 2 holds the low four bits of quad q.
 *   U5:          bit q of a fifth plane is quad q's top bit.
 *   U6:          bit pair q % 4 of plane 4 + q / 4 is quad q's top two bits. */
typedef struct {
    NumberType code_type, scale_type;
    int subgroup_size, zero_point;
    int has_zero_points, has_offsets, has_levels;
    int8_t levels[16];
} Scheme;

#define PLANE_BYTES (PANEL_WIDTH * 4)

static inline bool has_integer_codes(const Scheme *scheme) { return scheme->code_type <= I8; }

static inline int subgroups_per_chunk(const Scheme *scheme) {
    return scheme->subgroup_size == CHUNK / 2 ? 2 : scheme->subgroup_size == CHUNK;
}

static inline int scale_bytes(const Scheme *scheme) {
    return PANEL_WIDTH * type_bits(scheme->scale_type) / 8;
}

static inline int header_bytes(const Scheme *scheme) {
    return (1 + scheme->has_offsets) * scale_bytes(scheme) + scheme->has_zero_points * PANEL_WIDTH;
}

static inline int subgroup_bytes(const Scheme *scheme) {
    return (1 + scheme->has_offsets) * subgroups_per_chunk(scheme) * PANEL_WIDTH;
}

static inline int chunk_bytes(const Scheme *scheme) {
    return subgroup_bytes(scheme) + CHUNK * PANEL_WIDTH * type_bits(scheme->code_type) / 8;
}

/* Berth's int8 and int4 have column scales, one for each padded input. Such a matrix multiplies
 * H (column_scales * x) in place of x, where H is the Hadamard transform of each block of
 * ROTATION_SIZE inputs, without normalization. It holds the weights with the inverse applied. */
typedef struct {
    char *data;
    int num_panels, num_groups, group_size;
    WeightFormat format;
    Scheme scheme; /* only for STORED */
    const float *column_scales; /* or NULL, if the inputs are not transformed */
} PackedMatrix;

static inline int padded_inputs(const PackedMatrix *matrix) {
    return matrix->num_groups * matrix->group_size;
}

/* The size of the rotated block that begins at input `first`. The last may be a single chunk. */
static inline int rotation_size_at(const PackedMatrix *matrix, int first) {
    return padded_inputs(matrix) - first < ROTATION_SIZE ? CHUNK : ROTATION_SIZE;
}

static inline size_t group_bytes(const PackedMatrix *matrix) {
    size_t group_size = matrix->group_size;
    if (matrix->format == STORED)
        return header_bytes(&matrix->scheme) + group_size / CHUNK * chunk_bytes(&matrix->scheme);
    return PANEL_WIDTH * group_size * sizeof(float);
}

static inline char *group_at(const PackedMatrix *matrix, int panel, int group_index) {
    return matrix->data + ((size_t)panel * matrix->num_groups + group_index) * group_bytes(matrix);
}

/* The arrays of `WeightTerms` in checkpoints/tensors.py. Each is contiguous, with a row for each of
 * the matrix's padded outputs, and covers its padded inputs. */
typedef enum {
    CODES,
    SCALES,
    OFFSETS,
    ZERO_POINTS,
    SUBGROUP_SCALES,
    SUBGROUP_OFFSETS,
    NUM_TERMS
} Term;

/* Returns the bytes that one group of one row takes in a term's array, or 0 if there is none. */
int term_bytes(const PackedMatrix *matrix, Term term);

/* Packs a chunk of codes from each of a panel's rows, and returns the end of what it wrote. */
char *pack_codes(char *target, const char *codes, size_t row_bytes, NumberType type);

void pack_stored_matrix(const PackedMatrix *matrix, const char *const terms[NUM_TERMS]);
/* Reads the values that a row holds, without undoing any transform. It writes those of the inputs
 * from `first`, which begins a chunk, up to `end`. */
void unpack_stored_row(float *out, const PackedMatrix *matrix, int row, int first, int end);

#endif
