/* Source to tokens, with Jinja's trim_blocks and lstrip_blocks on. */
#include "text/jinja/parser.h"

#include "base/utf8.h"

#include <errno.h>
#include <stdlib.h>
#include <utf8proc.h>

/* The source ends with a NUL, so looking ahead needs no bounds. vm->line is the line of `at`. */
typedef struct lexer {
    lt_jvm *vm;
    const char *source, *at, *end;
    lt_jtoken *tokens;
    size_t count, capacity;
} lexer;

static lt_jstr span(const char *start, const char *end) {
    return (lt_jstr){.bytes = start, .length = (size_t)(end - start)};
}

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static const char *find(const lexer *l, const char *from, const char *text) {
    return memmem(from, (size_t)(l->end - from), text, strlen(text));
}

static void advance(lexer *l, const char *to) {
    for (; l->at < to; l->at++)
        l->vm->line += *l->at == '\n';
}

static const char *after_space(const lexer *l, const char *at) {
    return lt_jstr_strip(l->vm, span(at, l->end), NULL, LT_JLEFT).bytes;
}

static lt_jtoken *emit(lexer *l, lt_jtoken_kind kind, lt_jstr text) {
    l->tokens = lt_jgrow(l->vm, l->tokens, l->count, &l->capacity, sizeof *l->tokens);
    l->tokens[l->count] = (lt_jtoken){.kind = kind, .line = l->vm->line, .text = text};
    return &l->tokens[l->count++];
}

static lt_jtoken *emit_until(lexer *l, lt_jtoken_kind kind, const char *end) {
    lt_jtoken *token = emit(l, kind, span(l->at, end));
    advance(l, end);
    return token;
}

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static bool is_name_byte(char c) {
    return is_digit(c) || c == '_' || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z') || (c & 0x80);
}

/* Reads up to `most` digits, and fails if there are fewer than `least`. */
static int32_t read_code(lexer *l, const char **at, int base, size_t least, size_t most) {
    char digits[9] = {0};
    size_t count = strspn(*at, base == 8 ? "01234567" : "0123456789abcdefABCDEF");
    count = LT_MIN(count, most);
    memcpy(digits, *at, count);
    *at += count;
    long long code = strtoll(digits, NULL, base);
    if (count < least || code > 0x10ffff || !utf8proc_codepoint_valid((int32_t)code))
        lt_jfail(l->vm, "a string has an escape that names no character");
    return (int32_t)code;
}

/* Decodes the escape whose backslash is just before `at`, and returns where it ends. */
static const char *lex_escape(lexer *l, const char *at, lt_jstr *text) {
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    const char *letter = *at ? strchr(letters, *at) : NULL;
    size_t hex_digits = *at == 'x' ? 2 : *at == 'u' ? 4 : *at == 'U' ? 8 : 0;
    int32_t code = '\\'; /* an unknown escape stands for itself */
    if (*at == '\n')
        return at + 1;
    if (*at == 'N')
        lt_junsupported(l->vm, "the escape '\\N'");
    if (letter || hex_digits)
        at++;
    if (letter)
        code = (unsigned char)meanings[letter - letters];
    else if (hex_digits)
        code = read_code(l, &at, 16, hex_digits, hex_digits);
    else if (*at >= '0' && *at <= '7')
        code = read_code(l, &at, 8, 1, 3);
    lt_jstr_append_code(l->vm, text, code, 0);
    return at;
}

static void lex_string(lexer *l) {
    lt_jstr text = lt_jstr_of("");
    const char *at = l->at + 1;
    while (*at != *l->at) {
        if (at == l->end)
            lt_jfail(l->vm, "a string is never closed");
        if (*at == '\\')
            at = lex_escape(l, at + 1, &text);
        else
            lt_jstr_append_bytes(l->vm, &text, at++, 1, 0);
    }
    lt_jvalue value = lt_jstring(l->vm, text);
    emit_until(l, LT_JTOKEN_LITERAL, at + 1)->value = value;
}

/* Copies digits, which single underscores may separate, and returns where they end. */
static const char *copy_digits(lexer *l, const char *at, const char *digits, lt_jstr *number) {
    for (;; at++) {
        const char *digit = at + (*at == '_');
        if (!*digit || !strchr(digits, *digit))
            return at;
        at = digit;
        lt_jstr_append_bytes(l->vm, number, at, 1, 0);
    }
}

/* Copies the fraction and the exponent that follow a number's first digits, if there are any. */
static const char *copy_float_tail(lexer *l, const char *at, lt_jstr *number) {
    if (*at == '.' && is_digit(at[1])) {
        lt_jstr_puts(l->vm, number, ".");
        at = copy_digits(l, at + 1, "0123456789", number);
    }
    if ((*at | 0x20) != 'e')
        return at;
    const char *exponent = at + 1 + (at[1] == '+' || at[1] == '-');
    if (!is_digit(*exponent))
        return at;
    lt_jstr_append(l->vm, number, span(at, exponent));
    return copy_digits(l, exponent, "0123456789", number);
}

static void lex_number(lexer *l) {
    int prefix = l->at[0] == '0' ? l->at[1] | 0x20 : 0;
    int base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;
    const char *digits = base == 16   ? "0123456789abcdefABCDEF"
                         : base == 10 ? "0123456789"
                         : base == 8  ? "01234567"
                                      : "01";
    lt_jstr number = lt_jstr_of("");
    const char *integer_end = copy_digits(l, l->at + (base == 10 ? 0 : 2), digits, &number);
    /* In `pairs.0.1` the numbers are indexes. */
    const char *end = base == 10 && l->at[-1] != '.' ? copy_float_tail(l, integer_end, &number) : integer_end;
    const char *text = lt_jstr_terminated(l->vm, number);
    errno = 0;
    lt_jvalue value = end == integer_end ? lt_jint(strtoll(text, NULL, base)) : lt_jfloat(strtod(text, NULL));
    if (errno && value.kind == LT_JINT)
        lt_junsupported(l->vm, "an integer beyond 64 bits");
    emit_until(l, LT_JTOKEN_LITERAL, end)->value = value;
}

static void lex_name(lexer *l) {
    const char *end = l->at;
    while (is_name_byte(*end) && after_space(l, end) == end)
        end++;
    emit_until(l, LT_JTOKEN_NAME, end);
}

static void lex_symbol(lexer *l) {
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    size_t length = *l->at && strchr("+-*/%~<>=.:,|()[]{}", *l->at);
    for (size_t i = 0; i < LT_COUNT(pairs); i++)
        if (starts_with(l->at, pairs[i]))
            length = 2;
    if (!length)
        lt_jfail(l->vm, "unexpected character '%c'", *l->at);
    emit_until(l, LT_JTOKEN_SYMBOL, l->at + length);
}

/* If a tag ends at `at` with `closer`, where the text after it starts; otherwise NULL. */
static const char *after_closer(const lexer *l, const char *at, const char *closer) {
    bool is_block = closer[0] != '}';
    if (*at == '-' && starts_with(at + 1, closer))
        return after_space(l, at + 3);
    if (*at == '+' && is_block && starts_with(at + 1, closer))
        return at + 3;
    if (!starts_with(at, closer))
        return NULL;
    return at + 2 + (is_block && at[2] == '\n');
}

static void lex_tag(lexer *l, const char *opener, const char *closer) {
    int line = emit(l, LT_JTOKEN_SYMBOL, lt_jstr_of(opener))->line;
    for (int braces = 0;;) { /* inside a dict, "}}" is two braces */
        advance(l, after_space(l, l->at));
        const char *after = braces > 0 && closer[0] == '}' ? NULL : after_closer(l, l->at, closer);
        if (after) {
            emit(l, LT_JTOKEN_SYMBOL, lt_jstr_of(closer));
            advance(l, after);
            return;
        }
        if (l->at == l->end) {
            l->vm->line = line;
            lt_jfail(l->vm, "'%s' is never closed with '%s'", opener, closer);
        }
        braces += (*l->at == '{') - (*l->at == '}');
        if (*l->at == '"' || *l->at == '\'')
            lex_string(l);
        else if (is_digit(*l->at))
            lex_number(l);
        else if (is_name_byte(*l->at))
            lex_name(l);
        else
            lex_symbol(l);
    }
}

static const char *after_opener(const char *tag) {
    return tag + 2 + (tag[2] == '-' || tag[2] == '+');
}

/* Drops the indentation from the end of `text`, if nothing else is on that line. */
static lt_jstr without_indentation(const lexer *l, lt_jstr text) {
    const char *newline = memrchr(text.bytes, '\n', text.length);
    const char *line = newline ? newline + 1 : text.bytes;
    bool starts_line = line == l->source || line[-1] == '\n';
    if (starts_line && after_space(l, line) == text.bytes + text.length)
        return span(text.bytes, line);
    return text;
}

/* Emits the text before `tag`, which may be the end of the source. */
static void lex_text(lexer *l, const char *tag) {
    lt_jstr text = span(l->at, tag);
    if (tag != l->end && tag[2] == '-')
        text = lt_jstr_strip(l->vm, text, NULL, LT_JRIGHT);
    else if (tag != l->end && tag[1] != '{' && tag[2] != '+')
        text = without_indentation(l, text);
    if (text.length)
        emit(l, LT_JTOKEN_TEXT, text);
    advance(l, tag);
}

static void skip_comment(lexer *l) {
    const char *closer = find(l, l->at, "#}");
    if (!closer)
        lt_jfail(l->vm, "'{#' is never closed with '#}'");
    bool has_sign = closer > l->at && (closer[-1] == '-' || closer[-1] == '+');
    advance(l, after_closer(l, closer - has_sign, "#}"));
}

/* If the tag whose inside starts at `at` holds only `word`, where its closer is; otherwise NULL. */
static const char *closer_after_word(const lexer *l, const char *at, const char *word) {
    at = after_space(l, at);
    if (!starts_with(at, word))
        return NULL;
    at = after_space(l, at + strlen(word));
    return after_closer(l, at, "%}") ? at : NULL;
}

static bool lex_raw(lexer *l) {
    const char *closer = closer_after_word(l, l->at, "raw");
    if (!closer)
        return false;
    advance(l, *closer == '%' ? closer + 2 : after_closer(l, closer, "%}")); /* trim_blocks spares this tag */
    for (const char *tag = find(l, l->at, "{%"); tag; tag = find(l, tag + 2, "{%")) {
        closer = closer_after_word(l, after_opener(tag), "endraw");
        if (closer) {
            lex_text(l, tag);
            advance(l, after_closer(l, closer, "%}"));
            return true;
        }
    }
    lt_jfail(l->vm, "'raw' is never closed with 'endraw'");
}

static const char *next_tag(const lexer *l) {
    for (const char *at = l->at; at < l->end; at++)
        if (at[0] == '{' && (at[1] == '{' || at[1] == '%' || at[1] == '#'))
            return at;
    return l->end;
}

/* Copies the source with every line ending as "\n", and without the last one. */
static lexer start_lexer(lt_jvm *vm, lt_jstr source) {
    char *copy = lt_jalloc(vm, source.length + 1, 1), *end = copy;
    for (size_t i = 0; i < source.length; i++)
        if (!lt_jstr_has_at(source, i, lt_jstr_of("\r\n")))
            *end++ = source.bytes[i] == '\r' ? '\n' : source.bytes[i];
    if (end > copy && end[-1] == '\n')
        *--end = '\0';
    return (lexer){.vm = vm, .source = copy, .at = copy, .end = end};
}

static void require_utf8(lexer *l) {
    const char *valid_end = l->source + lt_utf8_valid_prefix(l->source, (size_t)(l->end - l->source));
    if (valid_end == l->end)
        return;
    advance(l, valid_end);
    lt_jfail(l->vm, "the template is not UTF-8; save it in that encoding");
}

const lt_jtoken *lt_jtokenize(lt_jvm *vm, lt_jstr source) {
    lexer l = start_lexer(vm, source);
    require_utf8(&l);
    for (;;) {
        const char *tag = next_tag(&l);
        lex_text(&l, tag);
        if (tag == l.end)
            break;
        advance(&l, after_opener(tag));
        if (tag[1] == '#')
            skip_comment(&l);
        else if (tag[1] == '{')
            lex_tag(&l, "{{", "}}");
        else if (!lex_raw(&l))
            lex_tag(&l, "{%", "%}");
    }
    emit(&l, LT_JTOKEN_END, lt_jstr_of(""));
    return l.tokens;
}
