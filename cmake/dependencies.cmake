# The small libraries are linked statically where the system has their archives, so that the program
# runs on machines that lack them. libcurl, libzmq, Mooncake and cuBLASLt are opened at run time.
function(latens_find variable name package)
  find_library(${variable} NAMES lib${name}.a ${name})
  if(NOT ${variable})
    message(FATAL_ERROR "lib${name} was not found: install ${package}, or run `make deps`")
  endif()
endfunction()

find_package(Threads REQUIRED)
latens_find(JSON_C_LIBRARY json-c libjson-c-dev)
latens_find(PCRE2_LIBRARY pcre2-8 libpcre2-dev)
latens_find(UTF8PROC_LIBRARY utf8proc libutf8proc-dev)
latens_find(XXHASH_LIBRARY xxhash libxxhash-dev)
latens_find(CRYPTO_LIBRARY crypto libssl-dev)
latens_find(EVENT_CORE_LIBRARY event_core libevent-dev)
latens_find(EVENT_EXTRA_LIBRARY event_extra libevent-dev)
latens_find(HTTP_PARSER_LIBRARY http_parser libhttp-parser-dev)
latens_find(YAML_LIBRARY yaml libyaml-dev)

set(LATENS_LIBRARY_DEPENDENCIES ${JSON_C_LIBRARY} ${PCRE2_LIBRARY} ${UTF8PROC_LIBRARY} ${XXHASH_LIBRARY}
  ${CRYPTO_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS} m)
set(LATENS_PROGRAM_DEPENDENCIES ${EVENT_EXTRA_LIBRARY} ${EVENT_CORE_LIBRARY} ${HTTP_PARSER_LIBRARY} ${YAML_LIBRARY})
