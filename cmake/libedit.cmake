# libedit, for `latens run`. Its archive does not bring the libraries that it needs.
latens_find(EDIT_LIBRARY edit libedit-dev)
if(EDIT_LIBRARY MATCHES "\\.a$")
  latens_find(TINFO_LIBRARY tinfo libncurses-dev)
  latens_find(BSD_LIBRARY bsd libbsd-dev)
  latens_find(MD_LIBRARY md libmd-dev)
endif()
list(APPEND LATENS_PROGRAM_DEPENDENCIES ${EDIT_LIBRARY} ${TINFO_LIBRARY} ${BSD_LIBRARY} ${MD_LIBRARY})
