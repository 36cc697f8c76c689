#include "text/tokenizer/pattern.h"

#include "base/containers.h"
#include "base/util.h"

#include <string.h>

/* Unicode's White_Space and its complement, as members of a class. PCRE2's own \s also takes U+180E. */
static const char space[] =
    "\\t-\\r \\x{85}\\x{a0}\\x{1680}\\x{2000}-\\x{200a}\\x{2028}\\x{2029}\\x{202f}\\x{205f}\\x{3000}";
static const char not_space[] =
    "\\x{0}-\\x{8}\\x{e}-\\x{1f}!-\\x{84}\\x{86}-\\x{9f}\\x{a1}-\\x{167f}\\x{1681}-\\x{1fff}\\x{200b}-\\x{"
    "2027}"
    "\\x{202a}-\\x{202e}\\x{2030}-\\x{205e}\\x{2060}-\\x{2fff}\\x{3001}-\\x{10ffff}";

static const char categories[][3] = {"Lu", "Ll", "Lt", "Lm", "Lo", "Mn", "Mc", "Me", "Nd", "Nl",
                                     "No", "Pc", "Pd", "Ps", "Pe", "Pi", "Pf", "Po", "Sm", "Sc",
                                     "Sk", "So", "Zs", "Zl", "Zp", "Cc", "Cf", "Cs", "Co", "Cn"};

/* From 10.40 a bare script name also matches characters that are merely used with the script. */
#if PCRE2_MAJOR > 10 || PCRE2_MINOR >= 40
#define SCRIPT_PREFIX "sc:"
#else
#define SCRIPT_PREFIX ""
#endif

typedef struct rewriter {
    const char *at;
    lt_buffer out;
    const char *refused; /* where the first construct starts that cannot be rewritten */
} rewriter;

static void refuse(rewriter *pattern) {
    if (!pattern->refused)
        pattern->refused = pattern->at;
    pattern->at += strlen(pattern->at);
}

static bool comes_next(const rewriter *pattern, const char *text) {
    return strncmp(pattern->at, text, strlen(text)) == 0;
}

static void copy(rewriter *pattern, size_t length) {
    lt_buffer_append(&pattern->out, pattern->at, length);
    pattern->at += length;
}

/* For the \p{NAME} at `at`, a bit for each of `categories` that it covers; none if NAME is no category. */
static uint32_t category_set(const char *at) {
    size_t length = strcspn(at + 3, "}");
    uint32_t set = 0;
    for (size_t i = 0; i < LT_COUNT(categories) && (length == 1 || length == 2); i++)
        set |= (uint32_t)(strncmp(at + 3, categories[i], length) == 0) << i;
    return set;
}

static void rewrite_property(rewriter *pattern) {
    size_t length = strcspn(pattern->at, "}");
    if (pattern->at[2] != '{' || !pattern->at[length]) {
        refuse(pattern);
        return;
    }
    bool is_category = category_set(pattern->at) != 0;
    copy(pattern, 3);
    lt_buffer_puts(&pattern->out, is_category ? "" : SCRIPT_PREFIX);
    copy(pattern, length - 2);
}

static void rewrite_escape(rewriter *pattern, bool in_class) {
    char c = pattern->at[1];
    bool alphanumeric = ((c | 0x20) >= 'a' && (c | 0x20) <= 'z') || (c >= '0' && c <= '9');
    if (c == 's' || c == 'S') {
        if (in_class)
            lt_buffer_puts(&pattern->out, c == 's' ? space : not_space);
        else
            lt_buffer_printf(&pattern->out, "[%s%s]", c == 's' ? "" : "^", space);
        pattern->at += 2;
    } else if (c == 'p' || c == 'P') {
        rewrite_property(pattern);
    } else if (c == 'u' && strspn(pattern->at + 2, "0123456789abcdefABCDEF") >= 4) {
        lt_buffer_printf(&pattern->out, "\\x{%.4s}", pattern->at + 2);
        pattern->at += 6;
    } else if (c == 'v') {
        lt_buffer_puts(&pattern->out, "\\x{b}");
        pattern->at += 2;
    } else if (c && (!alphanumeric || strchr("tnrfaexdDAzZ", c))) {
        copy(pattern, 2);
    } else {
        refuse(pattern);
    }
}

/* Stops at the closing bracket. */
static void rewrite_members(rewriter *pattern) {
    while (*pattern->at && *pattern->at != ']') {
        if (*pattern->at == '[' || comes_next(pattern, "&&"))
            refuse(pattern);
        else if (*pattern->at == '\\')
            rewrite_escape(pattern, true);
        else
            copy(pattern, 1);
    }
}

/* [CATEGORIES&&[^MEMBERS]] becomes [^MEMBERS OTHER-CATEGORIES]. A look-ahead would do too, but repeating it
 * takes stack for every character. False, with nothing read, when the class has another form. */
static bool rewrite_difference(rewriter *pattern) {
    const char *at = pattern->at + 1;
    uint32_t kept = 0;
    for (; strncmp(at, "\\p{", 3) == 0 && category_set(at) && strchr(at, '}'); at = strchr(at, '}') + 1)
        kept |= category_set(at);
    if (!kept || strncmp(at, "&&[^", 4) != 0)
        return false;
    lt_buffer_puts(&pattern->out, "[^");
    for (size_t i = 0; i < LT_COUNT(categories); i++)
        if (!(kept >> i & 1))
            lt_buffer_printf(&pattern->out, "\\p{%s}", categories[i]);
    pattern->at = at + 4;
    rewrite_members(pattern);
    if (comes_next(pattern, "]]"))
        pattern->at++;
    else
        refuse(pattern);
    return true;
}

static void rewrite_class(rewriter *pattern) {
    if (!rewrite_difference(pattern)) {
        copy(pattern, comes_next(pattern, "[^") ? 2 : 1);
        if (*pattern->at == ']') /* a member when it comes first */
            copy(pattern, 1);
        rewrite_members(pattern);
    }
    if (*pattern->at)
        copy(pattern, 1);
}

/* Groups with other options than i, and the counts {,n}, {n}? and {n,m}+, have other meanings in PCRE2. */
static bool reads_differently(const char *at) {
    if (at[0] == '(')
        return at[1] == '*' || (at[1] == '?' && !strchr(":=!<>", at[2]) && strncmp(at + 2, "i:", 2) != 0);
    if (at[0] != '{')
        return false;
    const char *end = at + 1 + strspn(at + 1, "0123456789,");
    bool exact = !memchr(at, ',', (size_t)(end - at));
    return *end == '}' && (at[1] == ',' || end[1] == '+' || (exact && end[1] == '?'));
}

static void rewrite(rewriter *pattern) {
    if (comes_next(pattern, "(?i)")) /* elsewhere the two differ on how far it reaches */
        copy(pattern, 4);
    while (*pattern->at) {
        if (*pattern->at == '\\')
            rewrite_escape(pattern, false);
        else if (*pattern->at == '[')
            rewrite_class(pattern);
        else if (reads_differently(pattern->at))
            refuse(pattern);
        else
            copy(pattern, 1);
    }
}

static latens_status compile(const char *pattern, uint32_t options, pcre2_code **code, latens_error *error) {
    int reason;
    PCRE2_SIZE offset;
    *code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF | options, &reason, &offset,
                          NULL);
    if (!*code) {
        PCRE2_UCHAR message[128];
        pcre2_get_error_message(reason, message, sizeof message);
        return LT_FAIL(error, LATENS_UNSUPPORTED, "a pattern is not supported: %s", (const char *)message);
    }
    pcre2_jit_compile(*code,
                      PCRE2_JIT_COMPLETE); /* where this fails, the interpreter gives the same matches */
    return LATENS_OK;
}

latens_status lt_pattern_compile(const char *pattern, bool literal, pcre2_code **code, latens_error *error) {
    *code = NULL;
    if (literal)
        return compile(pattern, PCRE2_LITERAL, code, error);
    rewriter state = {.at = pattern};
    lt_buffer_puts(&state.out, "(*LF)");
    rewrite(&state);
    latens_status status;
    if (state.refused)
        status =
            LT_FAIL(error, LATENS_UNSUPPORTED, "a pattern is not supported from '%.16s' on", state.refused);
    else if (state.out.failed)
        status = LT_FAIL_MEMORY(error);
    else /* in Oniguruma ^ and $ match at every line */
        status = compile(state.out.data, PCRE2_UCP | PCRE2_MULTILINE, code, error);
    lt_buffer_free(&state.out);
    return status;
}
