# The CPU kernels are compiled once for each instruction set, and dispatch.c chooses at run time.
# Contraction is off so that a product is fused only where the source says so.
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)
file(GLOB cpu_kernel_sources CONFIGURE_DEPENDS ${root}/src/kernels/cpu/*.c)
list(FILTER cpu_kernel_sources EXCLUDE REGEX "/dispatch\\.c$")
target_sources(latens PRIVATE ${root}/src/kernels/cpu/dispatch.c)

# `primitives` names a header in vector/. The remaining arguments are compiler flags.
function(latens_add_cpu_variant name primitives)
  add_library(latens_${name} OBJECT ${cpu_kernel_sources})
  target_include_directories(latens_${name} PRIVATE ${root}/include ${root}/src)
  target_compile_definitions(latens_${name} PRIVATE
    LT_VARIANT="${name}" LT_VECTOR_HEADER="kernels/cpu/vector/${primitives}.h")
  target_compile_options(latens_${name} PRIVATE -ffp-contract=off ${ARGN})
  target_sources(latens PRIVATE $<TARGET_OBJECTS:latens_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  latens_add_cpu_variant(neon neon)
  latens_add_cpu_variant(dotprod neon -march=armv8.2-a+dotprod)
else()
  latens_add_cpu_variant(portable portable)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  latens_add_cpu_variant(avx2 avx2 -mavx2 -mfma -mf16c)
  latens_add_cpu_variant(avx512 avx512 -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
  # The linter has read the same sources twice already.
  set_target_properties(latens_avx512 PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endif()
