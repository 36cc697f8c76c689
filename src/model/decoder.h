/* The decoder architecture that all families use, and its parts, from which drafters build theirs. */
#ifndef LT_MODEL_DECODER_H
#define LT_MODEL_DECODER_H

#include "model/blocks/block.h"

const lt_architecture *lt_decoder(void);

/* Calls `add` for one layer, or for what comes before the first or after the last. A part of another stage is
 * checked and registers its caches, but leaves no weights and no blocks. */
void lt_add_part(lt_model *model, lt_loader *loader, int layer, void (*add)(const lt_builder *));

/* The block that makes the next one's input, unless the residual stream is plain. */
void lt_add_residual_block(const lt_builder *builder, lt_residual_site site);

/* A layer's blocks, whose tensors are under the loader's prefix. */
void lt_add_layer_blocks(const lt_builder *builder);
void lt_add_embedding(const lt_builder *builder);

/* A drafter's embedding or head. Checkpoints often repeat the target's, which is then shared. */
typedef struct lt_draft_tables {
    bool own_embedding, own_head;
    const char *head_name;
} lt_draft_tables;

/* Looks for an embedding and `head_name` under the prefix. */
lt_draft_tables lt_find_draft_tables(const lt_model *model, const char *prefix, const char *head_name);

/* Loads or borrows the drafter's embedding and head, under the loader's prefix. `embedding` is the target's
 * on this stage. */
void lt_add_draft_tables(const lt_builder *builder, lt_draft_tables tables, lt_weight embedding);

/* The weights that a drafter's pass reads, with a head that it borrows, but without routed experts. */
uint64_t lt_draft_pass_bytes(const lt_model *model, bool own_head);

bool lt_model_has_tensor(const lt_model *model, const char *prefix, const char *name);

#endif
