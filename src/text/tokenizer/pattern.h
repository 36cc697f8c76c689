/* Tokenizers' regular expressions are written for Oniguruma or for Rust's regex crate. PCRE2 reads some of
 * their syntax differently without complaint, so each is rewritten or refused. */
#ifndef LT_TEXT_TOKENIZER_PATTERN_H
#define LT_TEXT_TOKENIZER_PATTERN_H

#include "base/status.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* With `literal`, the pattern is plain text. Release the code with pcre2_code_free. */
latens_status lt_pattern_compile(const char *pattern, bool literal, pcre2_code **code, latens_error *error);

#endif
