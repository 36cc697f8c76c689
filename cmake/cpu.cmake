# The CPU kernels are compiled once for each instruction set, and dispatch.c chooses at run time.
# Contraction is off so that a product is fused only where the source says so.
file(GLOB cpu_kernel_sources CONFIGURE_DEPENDS src/kernels/cpu/*.c)
list(FILTER cpu_kernel_sources EXCLUDE REGEX "/dispatch\\.c$")
target_sources(latens PRIVATE src/kernels/cpu/dispatch.c)

# The remaining arguments are compiler flags.
function(latens_add_cpu_variant name)
  add_library(latens_${name} OBJECT ${cpu_kernel_sources})
  target_include_directories(latens_${name} PRIVATE include src)
  target_compile_definitions(latens_${name} PRIVATE
    LT_VARIANT="${name}" LT_VECTOR_HEADER="kernels/cpu/vector/${name}.h")
  target_compile_options(latens_${name} PRIVATE -ffp-contract=off ${ARGN})
  target_sources(latens PRIVATE $<TARGET_OBJECTS:latens_${name}>)
endfunction()

latens_add_cpu_variant(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  latens_add_cpu_variant(avx2 -mavx2 -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  latens_add_cpu_variant(neon)
endif()
