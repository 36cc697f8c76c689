/* The pre-tokenizer: cuts text into the words that are merged one by one. Each rule cuts the pieces that the
 * rule before it left. */
#ifndef LT_TEXT_TOKENIZER_SPLITTER_H
#define LT_TEXT_TOKENIZER_SPLITTER_H

#include "base/json.h"
#include "text/tokenizer/pattern.h"

/* What becomes of a match. */
typedef enum lt_split_behavior {
    LT_DELIMITER_REMOVED,
    LT_DELIMITER_ISOLATED,
    LT_DELIMITER_MERGED_WITH_PREVIOUS,
    LT_DELIMITER_MERGED_WITH_NEXT,
    LT_DELIMITER_CONTIGUOUS /* neighbouring matches form one piece */
} lt_split_behavior;

typedef struct lt_split_rule {
    pcre2_code *pattern; /* NULL leaves pieces whole */
    lt_split_behavior behavior;
    bool by_category;  /* the pattern names only ASCII characters, so the Unicode fallback applies */
    bool invert;       /* the text between matches counts as the matches */
    bool prefix_space; /* first give each piece a leading space; only in the last rule */
} lt_split_rule;

enum { LT_MAX_SPLIT_RULES = 32 };

/* Ready when zeroed. */
typedef struct lt_splitter {
    lt_split_rule rules[LT_MAX_SPLIT_RULES];
    int rule_count;
    bool byte_level; /* the ByteLevel step has been read */
} lt_splitter;

/* Adds the rule for one step of tokenizer.json's "pre_tokenizer". */
latens_status lt_splitter_read_step(lt_splitter *splitter, const char *type, const json_object *step,
                                    latens_error *error);

/* Adds a rule that isolates the matches of a regular expression. */
latens_status lt_splitter_add_pattern(lt_splitter *splitter, const char *pattern, latens_error *error);

void lt_splitter_free(lt_splitter *splitter);

/* Memory that is reused from text to text. Ready when zeroed. */
typedef struct lt_split_scratch {
    pcre2_match_data *match;
    pcre2_match_context *limits;
    lt_buffer spaced;
    lt_buffer subjects[LT_MAX_SPLIT_RULES];
} lt_split_scratch;

/* Takes a word, whose last byte comes before offset `end` of the text. False means out of memory. */
typedef bool lt_word_sink(void *context, const char *word, size_t length, size_t end);

/* `text` is valid UTF-8. */
latens_status lt_splitter_split(const lt_splitter *splitter, const char *text, size_t length,
                                lt_split_scratch *scratch, lt_word_sink *sink, void *context,
                                latens_error *error);
void lt_split_scratch_free(lt_split_scratch *scratch);

#endif
