/* The operations that write, copy and attend to a KV cache, and an encoder's attention. */
#include "program.h"

static const char *run_copy_blocks(const Program *self, const Operation *op, int num_rows) {
    (void)self;
    if (!all_below(op->copies.pairs, num_rows * 2, op->copies.cache.num_blocks))
        return "a block is outside the cache";
    copy_blocks(&op->copies.cache, op->copies.pairs, num_rows);
    return NULL;
}

PyObject *record_copy_blocks(Program *self, PyObject *args) {
    PyObject *counter, *cache, *pairs;
    int head_size;
    if (!PyArg_ParseTuple(args, "OOiO", &counter, &cache, &head_size, &pairs)) return NULL;
    Operation op = begin_operation(self, counter);
    op.run = run_copy_blocks;
    op.copies.cache = acquire_cache(&self->buffers, cache, head_size);
    op.copies.pairs = indices_argument(self, &op, pairs, "pairs");
    op.capacity /= 2;
    return append_operation(self, &op, 0);
}

static const char *run_write_kv(const Program *self, const Operation *op, int num_rows) {
    if (!all_below(op->write_kv.slot_mapping, num_rows, op->write_kv.cache.num_blocks * BLOCK_SIZE))
        return "a slot is outside the cache";
    self->kernels->write_kv(&op->write_kv, num_rows);
    return NULL;
}

static void skip_write_kv_rows(Operation *op, int count) {
    op->write_kv.keys = skip_rows(op->write_kv.keys, count);
    op->write_kv.values = skip_rows(op->write_kv.values, count);
    op->write_kv.slot_mapping += count;
}

PyObject *record_write_kv(Program *self, PyObject *args) {
    PyObject *counter, *cache, *keys, *values, *slot_mapping;
    int head_size;
    if (!PyArg_ParseTuple(args, "OOiOOO", &counter, &cache, &head_size, &keys, &values,
                          &slot_mapping))
        return NULL;
    Operation op = begin_operation(self, counter);
    op.run = run_write_kv;
    op.skip_rows = skip_write_kv_rows;
    op.write_kv.cache = acquire_cache(&self->buffers, cache, head_size);
    op.write_kv.keys = rows_argument(self, &op, keys, "keys", READ);
    op.write_kv.values = rows_argument(self, &op, values, "values", READ);
    op.write_kv.slot_mapping = indices_argument(self, &op, slot_mapping, "slot_mapping");
    int64_t width = (int64_t)op.write_kv.cache.num_heads * head_size;
    require(op.write_kv.keys.width == width && op.write_kv.values.width == width,
            "keys and values must match the cache's heads");
    return append_operation(self, &op, 0);
}

static const char *run_paged_attention(const Program *self, const Operation *op, int num_rows) {
    const AttentionOp *attention = &op->attention;
    for (int row = 0; row < num_rows; row++) {
        int position = attention->positions[row], start = attention->table_starts[row];
        int last = position / BLOCK_SIZE;
        if (position < 0 || start < 0 || last >= attention->num_table_entries - start)
            return "a position is outside its block table";
        int first = first_visible(attention, position) / BLOCK_SIZE;
        if (!all_below(attention->block_tables + start + first, last - first + 1,
                       attention->cache.num_blocks))
            return "a block is outside the cache";
    }
    self->kernels->paged_attention(attention, num_rows, self->scratch);
    return NULL;
}

PyObject *record_paged_attention(Program *self, PyObject *args) {
    PyObject *counter, *out, *queries, *cache, *positions, *request_start_per_token, *table_starts,
        *block_tables, *sinks = Py_None;
    int head_size, sliding_window;
    float scale;
    if (!PyArg_ParseTuple(args, "OOOOiOOOOif|O", &counter, &out, &queries, &cache, &head_size,
                          &positions, &request_start_per_token, &table_starts, &block_tables,
                          &sliding_window, &scale, &sinks))
        return NULL;
    Operation op = begin_operation(self, counter);
    op.run = run_paged_attention;
    AttentionOp *attention = &op.attention;
    Vector ids = acquire_vector(&self->buffers, block_tables, "block_tables", 'i', READ);
    *attention = (AttentionOp){.block_tables = ids.data,
                               .num_table_entries = ids.length,
                               .sliding_window = sliding_window,
                               .scale = scale};
    attention->out = rows_argument(self, &op, out, "out", WRITE);
    attention->queries = rows_argument(self, &op, queries, "queries", READ);
    attention->cache = acquire_cache(&self->buffers, cache, head_size);
    attention->positions = indices_argument(self, &op, positions, "positions");
    attention->request_start_per_token =
        indices_argument(self, &op, request_start_per_token, "request_start_per_token");
    attention->table_starts = indices_argument(self, &op, table_starts, "table_starts");
    int64_t kv_width = (int64_t)attention->cache.num_heads * head_size;
    if (!require(sliding_window >= 0, "sliding_window must not be negative") ||
        !require(attention->queries.width % kv_width == 0,
                 "the width of queries must be a multiple of the cache's heads"))
        return NULL;
    int num_heads = attention->queries.width / head_size;
    int value_size = attention->value_size = attention->out.width / num_heads;
    require(attention->out.width % num_heads == 0 &&
                (attention->cache.is_latent ? value_size <= head_size : value_size == head_size),
            "out must be as wide as queries, or have narrower heads if the cache is latent");
    if (sinks != Py_None) attention->sinks = floats_argument(self, sinks, "sinks", num_heads);
    return append_operation(self, &op, attention_scratch_bytes(attention, op.capacity));
}

static const char *run_encoder_attention(const Program *self, const Operation *op, int num_rows) {
    self->kernels->encoder_attention(&op->encoder, num_rows, self->scratch);
    return NULL;
}

PyObject *record_encoder_attention(Program *self, PyObject *args) {
    PyObject *counter, *out, *queries, *keys, *values;
    int head_size;
    float scale;
    if (!PyArg_ParseTuple(args, "OOOOOif", &counter, &out, &queries, &keys, &values, &head_size,
                          &scale) ||
        !require_head_size(head_size))
        return NULL;
    Operation op = begin_operation(self, counter);
    op.run = run_encoder_attention;
    EncoderAttentionOp *encoder = &op.encoder;
    *encoder = (EncoderAttentionOp){.head_size = head_size, .scale = scale};
    encoder->out = rows_argument(self, &op, out, "out", WRITE);
    encoder->queries = rows_argument(self, &op, queries, "queries", READ);
    encoder->keys = rows_argument(self, &op, keys, "keys", READ);
    encoder->values = rows_argument(self, &op, values, "values", READ);
    int width = encoder->out.width;
    if (!require(width % head_size == 0 && encoder->queries.width == width &&
                     encoder->keys.width == width && encoder->values.width == width,
                 "out, queries, keys and values must have one width, of whole heads"))
        return NULL;
    return append_operation(self, &op, encoder_attention_scratch_bytes(encoder, op.capacity));
}
