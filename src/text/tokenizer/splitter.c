#include "text/tokenizer/splitter.h"

#include "base/utf8.h"
#include "base/util.h"
#include "text/tokenizer/unicode_fallback.h"

#include <string.h>

static const char gpt2_pattern[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";
static const char punctuation_pattern[] = "[!-/:-@\\[-`{-~\\p{P}]";

static bool names_only_ascii(const char *pattern) {
    for (const char *at = pattern; *at; at++)
        if ((uint8_t)*at >= 0x80)
            return false;
    return !strstr(pattern, "\\u") && !strstr(pattern, "\\x{");
}

/* `pattern` may be NULL. */
static latens_status add_rule(lt_splitter *splitter, lt_split_rule rule, const char *pattern, bool literal,
                              latens_error *error) {
    if (splitter->rule_count == LT_MAX_SPLIT_RULES)
        return LT_FAIL(error, LATENS_UNSUPPORTED, "it has more than %d steps", LT_MAX_SPLIT_RULES);
    if (pattern)
        LT_TRY(lt_pattern_compile(pattern, literal, &rule.pattern, error));
    rule.by_category = pattern && names_only_ascii(pattern);
    splitter->rules[splitter->rule_count++] = rule;
    return LATENS_OK;
}

latens_status lt_splitter_add_pattern(lt_splitter *splitter, const char *pattern, latens_error *error) {
    return add_rule(splitter, (lt_split_rule){.behavior = LT_DELIMITER_ISOLATED}, pattern, false, error);
}

static latens_status read_behavior(const json_object *step, lt_split_behavior *behavior,
                                   latens_error *error) {
    static const char *const names[] = {"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext",
                                        "Contiguous"};
    const char *name = "Isolated";
    LT_TRY(lt_json_get_string(step, "behavior", &name, NULL, error));
    for (*behavior = LT_DELIMITER_REMOVED; *behavior <= LT_DELIMITER_CONTIGUOUS; ++*behavior)
        if (strcmp(name, names[*behavior]) == 0)
            return LATENS_OK;
    return LT_FAIL(error, LATENS_UNSUPPORTED, "the behavior '%s' is not supported", name);
}

static latens_status read_split(lt_splitter *splitter, const json_object *step, latens_error *error) {
    lt_split_rule rule = {0};
    LT_TRY(read_behavior(step, &rule.behavior, error));
    LT_TRY(lt_json_get_bool(step, "invert", &rule.invert, error));
    const json_object *choice = lt_json_get(step, "pattern"), *literal = lt_json_get(choice, "String");
    const char *pattern;
    LT_TRY(lt_json_as_string(literal ? literal : lt_json_get(choice, "Regex"), "pattern", &pattern, NULL,
                             error));
    return add_rule(splitter, rule, pattern, literal != NULL, error);
}

static latens_status read_byte_level(lt_splitter *splitter, const json_object *step, latens_error *error) {
    lt_split_rule rule = {.behavior = LT_DELIMITER_ISOLATED, .prefix_space = true};
    bool use_regex = true;
    LT_TRY(lt_json_get_bool(step, "add_prefix_space", &rule.prefix_space, error));
    LT_TRY(lt_json_get_bool(step, "use_regex", &use_regex, error));
    splitter->byte_level = true;
    return add_rule(splitter, rule, use_regex ? gpt2_pattern : NULL, false, error);
}

latens_status lt_splitter_read_step(lt_splitter *splitter, const char *type, const json_object *step,
                                    latens_error *error) {
    if (splitter->byte_level) /* a later rule would see spelled bytes, which are never formed here */
        return LT_FAIL(error, LATENS_UNSUPPORTED, "%s after ByteLevel is not supported", type);
    if (strcmp(type, "ByteLevel") == 0)
        return read_byte_level(splitter, step, error);
    if (strcmp(type, "Split") == 0)
        return read_split(splitter, step, error);
    lt_split_rule rule = {0};
    if (strcmp(type, "Punctuation") == 0) {
        LT_TRY(read_behavior(step, &rule.behavior, error));
        return add_rule(splitter, rule, punctuation_pattern, false, error);
    }
    if (strcmp(type, "Digits") == 0) {
        bool individual = false;
        LT_TRY(lt_json_get_bool(step, "individual_digits", &individual, error));
        rule.behavior = individual ? LT_DELIMITER_ISOLATED : LT_DELIMITER_CONTIGUOUS;
        return add_rule(splitter, rule, "\\p{N}", false, error);
    }
    return LT_FAIL(error, LATENS_UNSUPPORTED, "%s is not supported", type);
}

void lt_splitter_free(lt_splitter *splitter) {
    for (int i = 0; i < splitter->rule_count; i++)
        pcre2_code_free(splitter->rules[i].pattern);
}

typedef struct splitting {
    const lt_splitter *splitter;
    lt_split_scratch *scratch;
    lt_word_sink *sink;
    void *context;
    latens_error *error;
} splitting;

/* A piece of the text on its way through one rule. */
typedef struct cutter {
    const lt_split_rule *rule;
    const char *text;
    const char *subject; /* the text that the pattern sees, after the Unicode fallback */
    size_t length, end;  /* `end` is the piece's offset in the whole text, plus its length */
    size_t start, done;  /* bytes [start, done) are the part that may still grow */
    bool after_match;
} cutter;

static latens_status split(const splitting *job, const lt_split_rule *rule, const char *text, size_t length,
                           size_t end);

static latens_status pass_on(const splitting *job, cutter *piece) {
    size_t start = piece->start;
    piece->start = piece->done;
    if (start == piece->done)
        return LATENS_OK;
    return split(job, piece->rule + 1, piece->text + start, piece->done - start,
                 piece->end - (piece->length - piece->done));
}

static bool joins_previous(lt_split_behavior behavior, bool after_match, bool match) {
    switch (behavior) {
    case LT_DELIMITER_MERGED_WITH_PREVIOUS:
        return match && !after_match;
    case LT_DELIMITER_MERGED_WITH_NEXT:
        return after_match && !match;
    case LT_DELIMITER_CONTIGUOUS:
        return match == after_match;
    default:
        return false;
    }
}

/* Takes the bytes up to `until`, which are one match or the text between two. */
static latens_status take(const splitting *job, cutter *piece, size_t until, bool match) {
    match ^= piece->rule->invert;
    if (!joins_previous(piece->rule->behavior, piece->after_match, match))
        LT_TRY(pass_on(job, piece));
    piece->done = until;
    piece->after_match = match;
    if (match && piece->rule->behavior == LT_DELIMITER_REMOVED)
        piece->start = until;
    return LATENS_OK;
}

/* *bounds is NULL when there is no match from `from` on. */
static latens_status search(const splitting *job, const cutter *piece, size_t from, const size_t **bounds) {
    lt_split_scratch *scratch = job->scratch;
    int result = pcre2_match(piece->rule->pattern, (PCRE2_SPTR)piece->subject, piece->length, from,
                             PCRE2_NO_UTF_CHECK, scratch->match, scratch->limits);
    if (result == PCRE2_ERROR_JIT_STACKLIMIT) /* the interpreter backtracks on the heap */
        result = pcre2_match(piece->rule->pattern, (PCRE2_SPTR)piece->subject, piece->length, from,
                             PCRE2_NO_UTF_CHECK | PCRE2_NO_JIT, scratch->match, scratch->limits);
    *bounds = result >= 0 ? pcre2_get_ovector_pointer(scratch->match) : NULL;
    if (result >= 0 || result == PCRE2_ERROR_NOMATCH)
        return LATENS_OK;
    PCRE2_UCHAR message[128];
    pcre2_get_error_message(result, message, sizeof message);
    return LT_FAIL(job->error, LATENS_INVALID, "the tokenizer's pattern cannot split this text: %s",
                   (const char *)message);
}

static latens_status cut_at_matches(const splitting *job, cutter *piece) {
    size_t last_end = SIZE_MAX;
    /* An empty match at the very end would change nothing. */
    for (size_t from = 0; from < piece->length;) {
        const size_t *bounds;
        LT_TRY(search(job, piece, from, &bounds));
        if (!bounds)
            break;
        size_t start = bounds[0], end = bounds[1];
        if (end == last_end) { /* an empty match that touches the one before does not count */
            size_t bytes;
            lt_utf8_next(piece->text + from, piece->length - from, &bytes);
            from += bytes;
            continue;
        }
        if (start > piece->done)
            LT_TRY(take(job, piece, start, false));
        LT_TRY(take(job, piece, end, true));
        from = last_end = end;
    }
    if (piece->done < piece->length)
        LT_TRY(take(job, piece, piece->length, false));
    return pass_on(job, piece);
}

static latens_status split(const splitting *job, const lt_split_rule *rule, const char *text, size_t length,
                           size_t end) {
    if (rule == job->splitter->rules + job->splitter->rule_count)
        return job->sink(job->context, text, length, end) ? LATENS_OK : LT_FAIL_MEMORY(job->error);
    if (rule->prefix_space && text[0] != ' ') {
        lt_buffer *spaced = &job->scratch->spaced;
        lt_buffer_truncate(spaced, 0);
        lt_buffer_puts(spaced, " ");
        lt_buffer_append(spaced, text, length);
        if (spaced->failed)
            return LT_FAIL_MEMORY(job->error);
        text = spaced->data;
        length++;
    }
    if (!rule->pattern)
        return split(job, rule + 1, text, length, end);
    cutter piece = {.rule = rule, .text = text, .subject = text, .length = length, .end = end};
    if (rule->by_category)
        piece.subject =
            lt_with_unicode_fallback(text, length, &job->scratch->subjects[rule - job->splitter->rules]);
    return piece.subject ? cut_at_matches(job, &piece) : LT_FAIL_MEMORY(job->error);
}

latens_status lt_splitter_split(const lt_splitter *splitter, const char *text, size_t length,
                                lt_split_scratch *scratch, lt_word_sink *sink, void *context,
                                latens_error *error) {
    if (!scratch->match)
        scratch->match = pcre2_match_data_create(1, NULL);
    if (!scratch->limits)
        scratch->limits = pcre2_match_context_create(NULL);
    if (!scratch->match || !scratch->limits)
        return LT_FAIL_MEMORY(error);
    /* Real patterns back out of a run of spaces one step at a time, so the limit grows with the text. */
    pcre2_set_match_limit(scratch->limits, (uint32_t)LT_MIN(10000000 + 16 * length, UINT32_MAX));
    splitting job = {splitter, scratch, sink, context, error};
    return length ? split(&job, splitter->rules, text, length, length) : LATENS_OK;
}

void lt_split_scratch_free(lt_split_scratch *scratch) {
    pcre2_match_data_free(scratch->match);
    pcre2_match_context_free(scratch->limits);
    lt_buffer_free(&scratch->spaced);
    for (size_t i = 0; i < LT_COUNT(scratch->subjects); i++)
        lt_buffer_free(&scratch->subjects[i]);
}
