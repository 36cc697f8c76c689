#include "weights/stored_format.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <fnmatch.h>
#include <pcre2.h>
#include <stdio.h>
#include <stdlib.h>

enum { ANY_LAYER = -1 };

/* Configs list thousands of modules, so rules are sorted by the layer that they name. */
typedef struct lt_scheme_rule {
    long layer;
    size_t order;
    char *text;
    lt_rule_syntax syntax;
    pcre2_code *pattern;
    pcre2_match_data *match;
    lt_scheme scheme;
} rule;

static long layer_named_by(const char *text) {
    static const char layers[] = "layers.";
    const char *found = strstr(text, layers);
    if (!found || !isdigit((unsigned char)found[sizeof layers - 1]))
        return ANY_LAYER;
    char *end;
    long layer = strtol(found + sizeof layers - 1, &end, 10);
    return *end == '.' || !*end ? layer : ANY_LAYER;
}

static latens_status compile(rule *r, const char *expression, latens_error *error) {
    int code;
    PCRE2_SIZE offset;
    r->pattern =
        pcre2_compile((PCRE2_SPTR)expression, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &code, &offset, NULL);
    if (!r->pattern)
        return LT_FAIL(error, LATENS_INVALID, "'%.200s' is not a regular expression", expression);
    pcre2_jit_compile(r->pattern, PCRE2_JIT_COMPLETE); /* only for speed */
    r->match = pcre2_match_data_create(1, NULL);
    return r->match ? LATENS_OK : LT_FAIL_MEMORY(error);
}

/* checkpoint/weights.h renames a multimodal checkpoint's tensors in the same way. */
static char *copy_lifted(const char *text) {
    static const char model[] = "model.", nested[] = "model.language_model.";
    bool is_nested = strncmp(text, nested, sizeof nested - 1) == 0;
    char *copy = strdup(text + (is_nested ? sizeof nested - sizeof model : 0));
    if (copy && is_nested)
        memcpy(copy, model, sizeof model - 1);
    return copy;
}

latens_status lt_stored_format_add(lt_stored_format *format, const char *text, lt_rule_syntax syntax,
                                   lt_scheme scheme, latens_error *error) {
    rule blank = {.layer = ANY_LAYER, .order = format->rules.count, .syntax = syntax, .scheme = scheme};
    if (!LT_VEC_PUSH(&format->rules, blank))
        return LT_FAIL_MEMORY(error);
    rule *added = &format->rules.items[blank.order];
    format->fp8 |= scheme.dtype == LT_E4M3;
    if (strncmp(text, "re:", 3) == 0)
        return compile(added, text + 3, error);
    added->layer = layer_named_by(text);
    added->text = copy_lifted(text);
    return added->text ? LATENS_OK : LT_FAIL_MEMORY(error);
}

static int by_layer(const void *left, const void *right) {
    const rule *a = left, *b = right;
    return a->layer != b->layer ? (a->layer > b->layer) - (a->layer < b->layer)
                                : (a->order > b->order) - (a->order < b->order);
}

void lt_stored_format_finish(lt_stored_format *format) {
    if (format->rules.count)
        qsort(format->rules.items, format->rules.count, sizeof(rule), by_layer);
}

void lt_stored_format_free(lt_stored_format *format) {
    for (size_t i = 0; i < format->rules.count; i++) {
        free(format->rules.items[i].text);
        pcre2_match_data_free(format->rules.items[i].match);
        pcre2_code_free(format->rules.items[i].pattern);
    }
    free(format->rules.items);
    *format = (lt_stored_format){0};
}

/* Whether `parts` is a run of the dotted parts of `name`: its last, unless `anywhere`. */
static bool has_parts(const char *name, const char *parts, bool anywhere) {
    size_t length = strlen(parts);
    for (const char *at = name; length && (at = strstr(at, parts)); at++)
        if ((at == name || at[-1] == '.') && (!at[length] || (anywhere && at[length] == '.')))
            return true;
    return false;
}

/* A model that wraps a language model puts a prefix before the modules' names, which a rule may lack or have.
 */
static bool matches(const rule *r, const char *module) {
    if (r->pattern)
        return pcre2_match(r->pattern, (PCRE2_SPTR)module, PCRE2_ZERO_TERMINATED, 0, 0, r->match, NULL) >= 0;
    bool is_glob = r->syntax == LT_MODULE_GLOB;
    return has_parts(module, r->text, is_glob) || has_parts(r->text, module, false) ||
           (is_glob && fnmatch(r->text, module, 0) == 0);
}

static const rule *first_match(const lt_stored_format *format, long layer, const char *module) {
    size_t low = 0, high = format->rules.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (format->rules.items[middle].layer < layer)
            low = middle + 1;
        else
            high = middle;
    }
    for (; low < format->rules.count && format->rules.items[low].layer == layer; low++)
        if (matches(&format->rules.items[low], module))
            return &format->rules.items[low];
    return NULL;
}

const lt_scheme *lt_stored_format_scheme(const lt_stored_format *format, const char *tensor) {
    const char *dot = strrchr(tensor, '.');
    if (!dot || strcmp(dot, ".weight") != 0)
        return NULL;
    char module[256];
    snprintf(module, sizeof module, "%.*s", (int)(dot - tensor), tensor);
    long layer = layer_named_by(module);
    const rule *general = first_match(format, ANY_LAYER, module),
               *own = layer == ANY_LAYER ? NULL : first_match(format, layer, module),
               *first = own && (!general || own->order < general->order) ? own : general;
    return first && first->scheme.dtype != LT_F32 ? &first->scheme : NULL;
}
