# Builds against an installed Latens:  cmake -S examples -B build/examples [-DCMAKE_PREFIX_PATH=PREFIX]
cmake_minimum_required(VERSION 3.22)
project(latens_examples LANGUAGES C)
find_package(latens 0.1 REQUIRED)

foreach(name generate attention prefix_cache)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE latens::latens)
endforeach()

# This one carries the library with it.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  add_executable(attention_cuda attention.c)
  target_compile_definitions(attention_cuda PRIVATE WITH_CUDA)
  target_link_libraries(attention_cuda PRIVATE latens::static CUDA::cudart_static)
endif()
