/* MiniCPM3: dense latent attention, with factors on the embedding, on every block's output and on the head's
 * input. */
#include "model/families/family.h"

/* Only norms read the residual stream. So it is kept divided by the blocks' factor: they then add their
 * outputs as in any model, and the factor moves to the embedding and to the norms' epsilon. */
latens_status lt_read_minicpm3(const json_object *config, lt_model_spec *spec, latens_error *error) {
    double embedding = 12, depth = 1.4, base_width = 256;
    spec->max_length = 32768;
    spec->epsilon = 1e-5f;
    spec->tied_embeddings = true;
    spec->mla = (lt_mla_spec){.query_rank = 768};
    LT_TRY(lt_read_decoder(config, spec, error));
    int heads = 1;
    LT_TRY(lt_read_size(config, "num_attention_heads", 512, &heads, error));
    spec->mla.value_dim = spec->hidden / heads;
    LT_TRY(lt_read_latent_attention(config, spec, error));
    LT_TRY(lt_json_get_double(config, "scale_emb", 1e-6, 1e6, &embedding, error));
    if (json_object_object_get_ex(config, "scale_depth", NULL)) /* null means no factor, here and below */
        depth = sqrt(spec->layers);
    LT_TRY(lt_json_get_double(config, "scale_depth", 1e-6, 1e6, &depth, error));
    if (json_object_object_get_ex(config, "dim_model_base", NULL))
        base_width = spec->hidden;
    LT_TRY(lt_json_get_double(config, "dim_model_base", 1, 1e9, &base_width, error));
    double factor = depth / sqrt(spec->layers);
    spec->embedding_scale = (float)(embedding / factor);
    spec->epsilon = (float)(spec->epsilon / (factor * factor));
    spec->head_scale = (float)(base_width / spec->hidden);
    return lt_read_rope(config, spec->mla.rope_dim, false, spec, error);
}
