cmake_minimum_required(VERSION 3.22)
project(latens VERSION 0.1.0 LANGUAGES C
  DESCRIPTION "Serving engine and attention library for latent-attention models")

# `make wheel` packs a finished build instead of compiling again.
if(LATENS_FINISHED_BUILD)
  install(SCRIPT ${LATENS_FINISHED_BUILD}/cmake_install.cmake COMPONENT wheel)
  add_custom_target(latens_installed)
  return()
endif()

set(LATENS_CUDA AUTO CACHE STRING "Build the CUDA device: ON, OFF, or AUTO when nvcc is found")
set(LATENS_SANITIZE "" CACHE STRING "Value for -fsanitize, such as address,undefined")
option(LATENS_TESTS "Build the C tests" OFF)
option(LATENS_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 17)
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_compile_definitions(_GNU_SOURCE)
include(cmake/warnings.cmake)
if(LATENS_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:C>:-g;-fsanitize=${LATENS_SANITIZE};-fno-sanitize-recover=all;-fno-omit-frame-pointer>")
  add_link_options(-fsanitize=${LATENS_SANITIZE})
endif()

include(cmake/dependencies.cmake)
include(cmake/libedit.cmake)

# The library is all of src/ but the program's three folders. The cmake/ files add the sources that
# need their own compiler flags.
file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
list(FILTER library_sources EXCLUDE REGEX "/src/(server|command|bench|cli|comm/mpi|device/cuda|kernels/(cpu|cuda))/")
add_library(latens STATIC ${library_sources})
target_include_directories(latens PUBLIC include src)
target_link_libraries(latens PUBLIC ${LATENS_LIBRARY_DEPENDENCIES})
set_source_files_properties(src/api/version.c PROPERTIES
  COMPILE_DEFINITIONS LATENS_VERSION="${PROJECT_VERSION}")
# Weights round to the same bits on every processor.
set_source_files_properties(src/weights/quantizer.c PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
include(cmake/cpu.cmake)
include(cmake/cuda.cmake)
include(cmake/ranks.cmake)

file(GLOB_RECURSE program_sources CONFIGURE_DEPENDS src/server/*.c src/command/*.c src/bench/*.c src/cli/*.c)
if(program_sources)
  add_executable(latens_program ${program_sources})
  set_target_properties(latens_program PROPERTIES OUTPUT_NAME latens BUILD_RPATH $ORIGIN)
  target_link_libraries(latens_program PRIVATE latens ${LATENS_PROGRAM_DEPENDENCIES})
endif()

include(cmake/install.cmake)

if(LATENS_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
