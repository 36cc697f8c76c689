add_compile_options(
  "$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Wvla;-Wstrict-prototypes;-Wmissing-prototypes>"
  "$<$<COMPILE_LANGUAGE:C>:-Wno-missing-field-initializers>"
  "$<$<AND:$<COMPILE_LANGUAGE:C>,$<BOOL:${LATENS_WERROR}>>:-Werror>")
