/* The formats of JSON Schema. Each pattern gives only valid values, in their usual spelling. */
#include "text/schema/regex.h"

#include "base/util.h"

#define YEAR "([1-9]\\d{3})"
#define FOURS "(0[48]|[2468][048]|[13579][26])"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|([1-9]\\d" FOURS "|([2468][048]|[13579][26])00)-02-29)"
#define MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" MINUTE ")"
#define AMOUNT "\\d{1,9}"
#define HOURS "T(" AMOUNT "H(" AMOUNT "M(" AMOUNT "S)?)?|" AMOUNT "M(" AMOUNT "S)?|" AMOUNT "S)"
#define DAYS "(" AMOUNT "Y(" AMOUNT "M(" AMOUNT "D)?)?|" AMOUNT "M(" AMOUNT "D)?|" AMOUNT "D)"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define HEX "[0-9a-fA-F]"
#define GROUP HEX "{1,4}"
#define GROUPS(most) "(" GROUP "(:" GROUP "){0," #most "})?"
#define LABEL "[A-Za-z0-9]([A-Za-z0-9-]{0,38}[A-Za-z0-9])?"
#define HOST LABEL "(\\." LABEL "){0,5}"
#define MAILBOX "[\\w+-]+(\\.[\\w+-]+)*"
#define PATH "([\\w.~!$&'()*+,;=:@/-]|%" HEX HEX ")*"
#define UUID(version, variant) "^" HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}$"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define IPV6 GROUP "(:" GROUP "){7}|" GROUPS(2) "::" GROUPS(3) "|" GROUPS(4) "::" GROUPS(1)
#define QUERY "(\\?" PATH ")?(#" PATH ")?"
#define URI "[a-z][a-z0-9+.-]{0,15}:(//(" HOST "(:\\d{1,4})?)?(/" PATH ")?|[\\w+]" PATH ")" QUERY

const char *lt_format_pattern(const char *format) {
    static const char *const formats[][2] = {
        {"date", "^" DATE "$"},
        {"time", "^" TIME "$"},
        {"date-time", "^" DATE "T" TIME "$"},
        {"duration", "^P(" DAYS "(" HOURS ")?|" HOURS "|" AMOUNT "W)$"},
        {"uuid", UUID(HEX, HEX)},
        {"uuid4", UUID("4", "[89abAB]")},
        {"ipv4", "^" IPV4 "$"},
        {"ipv6", "^(" IPV6 ")$"},
        {"ipvanyaddress", "^(" IPV4 "|" IPV6 ")$"},
        {"hostname|idn-hostname", "^" HOST "$"},
        {"email|idn-email", "^" MAILBOX "@" LABEL "\\." HOST "$"},
        {"uri|iri", "^" URI "$"},
        {"uri-reference|iri-reference", "^(" URI "|(/?[\\w.~-]+(/" PATH ")?|/)?" QUERY ")$"},
        {"json-pointer", "^(/([^~]|~[01])*)?$"}};
    for (size_t i = 0; i < LT_COUNT(formats); i++)
        if (lt_is_one_of(format, formats[i][0]))
            return formats[i][1];
    return NULL;
}
