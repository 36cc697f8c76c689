# Cross-compiles the kernel harness for ARM64, and runs it under qemu-user. It takes only the sources that the
# harness needs, so that no library has to be installed for that architecture.
cmake_minimum_required(VERSION 3.22)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
project(latens_arm64 LANGUAGES C)

set(LATENS_SHARDS 1 CACHE STRING "Run one case in this many")
include(../../cmake/warnings.cmake)
add_compile_definitions(_GNU_SOURCE XXH_INLINE_ALL)

set(src ../../src)
file(GLOB sources CONFIGURE_DEPENDS ../kernels/*.c ${src}/kernels/*.c ${src}/kernels/ref/*.c ${src}/device/*.c
  ${src}/device/cpu/*.c ${src}/attention/*.c)
list(FILTER sources EXCLUDE REGEX "/test_peers.c$")
add_executable(latens ${sources}
  ${src}/comm/collectives.c ${src}/base/containers.c ${src}/base/status.c ${src}/base/thread_pool.c ${src}/base/utf8.c)
include(../../cmake/cpu.cmake)
target_precompile_headers(latens_neon PRIVATE <arm_neon.h>) # or reading it takes most of the time
target_precompile_headers(latens_dotprod PRIVATE <arm_neon.h>)
set_target_properties(latens PROPERTIES OUTPUT_NAME test_kernels)
target_include_directories(latens PRIVATE ../../include ${src})
target_compile_options(latens PRIVATE -ffunction-sections)
target_link_libraries(latens PRIVATE -static -Wl,--gc-sections m)

# A processor with dot products runs both tables in turn. One without must not be given the table that uses them.
enable_testing()
add_test(NAME arm64_kernels
  COMMAND qemu-aarch64 -cpu neoverse-n1 $<TARGET_FILE:latens> --small --shard 0/${LATENS_SHARDS})
add_test(NAME arm64_without_dot_products
  COMMAND qemu-aarch64 -cpu cortex-a72 $<TARGET_FILE:latens> "linear 3 extreme")
