/* Reads a YAML file into a JSON tree, with the types that PyYAML gives to plain scalars. */
#include "command/settings.h"

#include "base/file.h"

#include <yaml.h>

/* Aliases can make a document endless, or far larger than its file. */
enum { MAX_DEPTH = 32, MAX_VALUES = 100000 };

typedef struct reader {
    yaml_document_t document;
    int values;
} reader;

static latens_status convert_scalar(const yaml_node_t *node, json_object **value, latens_error *error) {
    const char *text = (const char *)node->data.scalar.value;
    bool plain = node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
    if (plain && (!*text || lt_is_one_of(text, "~|null|Null|NULL")))
        return LATENS_OK;
    bool yes = lt_is_one_of(text, "true|True|TRUE|yes|Yes|YES|on|On|ON");
    if (plain && (yes || lt_is_one_of(text, "false|False|FALSE|no|No|NO|off|Off|OFF")))
        *value = json_object_new_boolean(yes);
    else if (!plain || lt_json_parse(text, strlen(text), value, NULL) != LATENS_OK)
        *value = json_object_new_string(text);
    return *value ? LATENS_OK : LT_FAIL_MEMORY(error);
}

static latens_status convert(reader *r, int index, int depth, json_object **value, latens_error *error);

/* Adds a node to an array, or with a `key` to an object. */
static latens_status add(reader *r, json_object *to, const char *key, int index, int depth,
                         latens_error *error) {
    json_object *value = NULL;
    latens_status status = to ? convert(r, index, depth + 1, &value, error) : LT_FAIL_MEMORY(error);
    if (status == LATENS_OK &&
        (key ? json_object_object_add(to, key, value) : json_object_array_add(to, value)))
        status = LT_FAIL_MEMORY(error);
    if (status != LATENS_OK)
        json_object_put(value);
    return status;
}

/* The caller releases *value, after a failure too. */
static latens_status convert(reader *r, int index, int depth, json_object **value, latens_error *error) {
    const yaml_node_t *node = yaml_document_get_node(&r->document, index);
    if (depth > MAX_DEPTH || ++r->values > MAX_VALUES)
        return LT_FAIL(error, LATENS_INVALID, "it has over %d levels or %d values", MAX_DEPTH, MAX_VALUES);
    if (node->type == YAML_SCALAR_NODE)
        return convert_scalar(node, value, error);
    if (node->type == YAML_SEQUENCE_NODE) {
        *value = json_object_new_array();
        for (const int *item = node->data.sequence.items.start; item < node->data.sequence.items.top; item++)
            LT_TRY(add(r, *value, NULL, *item, depth, error));
        return LATENS_OK;
    }
    *value = json_object_new_object();
    for (const yaml_node_pair_t *pair = node->data.mapping.pairs.start; pair < node->data.mapping.pairs.top;
         pair++) {
        const yaml_node_t *key = yaml_document_get_node(&r->document, pair->key);
        if (key->type != YAML_SCALAR_NODE)
            return LT_FAIL(error, LATENS_INVALID, "line %zu: a key must be text", key->start_mark.line + 1);
        LT_TRY(add(r, *value, (const char *)key->data.scalar.value, pair->value, depth, error));
    }
    return LATENS_OK;
}

static latens_status convert_document(reader *r, json_object **mapping, latens_error *error) {
    const yaml_node_t *root = yaml_document_get_root_node(&r->document);
    if (root && root->type != YAML_MAPPING_NODE)
        return LT_FAIL(error, LATENS_INVALID, "it must have lines of the form `flag: value`");
    if (root)
        return convert(r, 1, 0, mapping, error);
    *mapping = json_object_new_object();
    return *mapping ? LATENS_OK : LT_FAIL_MEMORY(error);
}

static latens_status load(yaml_parser_t *parser, reader *r, latens_error *error) {
    if (yaml_parser_load(parser, &r->document))
        return LATENS_OK;
    if (parser->error == YAML_READER_ERROR)
        return LT_FAIL(error, LATENS_INVALID, "byte %zu: %s; save it as UTF-8", parser->problem_offset,
                       parser->problem);
    return LT_FAIL(error, LATENS_INVALID, "line %zu, column %zu: %s", parser->problem_mark.line + 1,
                   parser->problem_mark.column + 1, parser->problem ? parser->problem : "out of memory");
}

static latens_status parse(yaml_parser_t *parser, json_object **mapping, latens_error *error) {
    reader r = {0};
    LT_TRY(load(parser, &r, error));
    latens_status status = convert_document(&r, mapping, error);
    yaml_document_delete(&r.document);
    LT_TRY(status);
    LT_TRY(load(parser, &r, error));
    bool more = yaml_document_get_root_node(&r.document) != NULL;
    yaml_document_delete(&r.document);
    return more ? LT_FAIL(error, LATENS_INVALID, "it has more than one document") : LATENS_OK;
}

latens_status cli_read_yaml(const char *path, json_object **mapping, latens_error *error) {
    lt_buffer text = {0};
    yaml_parser_t parser;
    if (!yaml_parser_initialize(&parser))
        return LT_FAIL_MEMORY(error);
    latens_status status = lt_file_read(path, &text, error);
    if (status == LATENS_OK) {
        yaml_parser_set_input_string(&parser, (const unsigned char *)text.data, text.length);
        if ((status = parse(&parser, mapping, error)) != LATENS_OK)
            lt_error_prefix(error, "%s", path);
    }
    yaml_parser_delete(&parser);
    lt_buffer_free(&text);
    return status;
}
