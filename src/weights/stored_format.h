/* What a checkpoint's config says of each matrix's format. Tensors show most of their format themselves, so
 * this serves to refuse what would be misread, to settle what they leave open, and to size a model without
 * them. */
#ifndef LT_WEIGHTS_STORED_FORMAT_H
#define LT_WEIGHTS_STORED_FORMAT_H

#include "base/dtype.h"
#include "base/json.h"

typedef struct lt_scheme {
    lt_dtype
        dtype; /* of the codes: LT_E4M3 or a grouped type. LT_F32 stands for a matrix that is left wide */
    lt_dtype scale_dtype;
    int group;      /* columns under one scale, or 0 for all */
    int block_rows; /* rows under one scale, where that is a square block's side; otherwise 0 */
    bool has_zero_points;
} lt_scheme;

typedef struct lt_stored_format {
    bool declared;         /* the config has a quantization_config */
    bool fp8;              /* some matrices are LT_E4M3 */
    int zero_point_offset; /* what the stored zero points lack */
    LT_VEC(struct lt_scheme_rule) rules;
} lt_stored_format;

/* How a rule's text names modules. In each of them, "re:" begins a regular expression for a name's start. */
typedef enum lt_rule_syntax {
    LT_MODULE_NAME, /* a module's own name */
    LT_MODULE_GLOB  /* that, a parent's, some of its dotted parts, or a glob */
} lt_rule_syntax;

/* The first rule that matches a module counts. Call lt_stored_format_finish after the last. */
latens_status lt_stored_format_add(lt_stored_format *format, const char *text, lt_rule_syntax syntax,
                                   lt_scheme scheme, latens_error *error);
void lt_stored_format_finish(lt_stored_format *format);
void lt_stored_format_free(lt_stored_format *format);

/* The scheme of this tensor, MODULE.weight. NULL if it is wide. */
const lt_scheme *lt_stored_format_scheme(const lt_stored_format *format, const char *tensor);

#endif
