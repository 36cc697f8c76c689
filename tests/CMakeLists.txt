# Every tests/FOLDER/test_NAME.c is a cmocka program, linked with the other C files of its folder.
find_library(CMOCKA_LIBRARY cmocka REQUIRED)

set(folders unit kernels)
if(TARGET latens_cuda)
  list(APPEND folders cuda)
endif()
foreach(folder ${folders})
  file(GLOB programs CONFIGURE_DEPENDS ${folder}/test_*.c)
  file(GLOB support CONFIGURE_DEPENDS ${folder}/*.c)
  list(FILTER support EXCLUDE REGEX "/test_[^/]*$")
  set(libraries latens ${CMOCKA_LIBRARY})
  if(support)
    add_library(${folder}_support STATIC ${support})
    target_link_libraries(${folder}_support PUBLIC ${libraries})
    set(libraries ${folder}_support)
  endif()
  foreach(source ${programs})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE ${libraries})
    set(command ${name})
    if(LATENS_SANITIZE AND name STREQUAL "test_kernels")
      list(APPEND command --small)
    endif()
    add_test(NAME ${name} COMMAND ${command})
    set_tests_properties(${name} PROPERTIES LABELS ${folder} SKIP_RETURN_CODE 77)
  endforeach()
endforeach()

# Every tests/drivers/NAME.c is a program through which the Python tests reach the library.
file(GLOB drivers CONFIGURE_DEPENDS drivers/*.c)
foreach(source ${drivers})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE latens)
  set_target_properties(${name} PROPERTIES BUILD_RPATH $ORIGIN/..)
endforeach()

# The fuzz targets, for a short seeded pass and for libFuzzer. The request's needs the server's routes.
file(GLOB routes CONFIGURE_DEPENDS ../src/server/api_*.c ../src/server/route_*.c)
add_library(fuzz_targets STATIC
  fuzz/targets.c fuzz/redis.c unit/scratch_folder.c ${routes} ../src/server/openai.c ../src/server/message_builder.c)
target_link_libraries(fuzz_targets PUBLIC latens ${CMOCKA_LIBRARY})
target_compile_definitions(fuzz_targets PUBLIC FUZZ_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/fuzz")
add_executable(test_fuzz fuzz/test_fuzz.c)
target_link_libraries(test_fuzz PRIVATE fuzz_targets)
add_test(NAME test_fuzz COMMAND test_fuzz)
add_executable(fuzzer EXCLUDE_FROM_ALL fuzz/libfuzzer.c)
target_link_libraries(fuzzer PRIVATE fuzz_targets -fsanitize=fuzzer)

target_link_options(test_peer_start PRIVATE LINKER:--wrap=lt_device_backend)
if(TARGET test_launch_order)
  target_link_options(test_launch_order PRIVATE LINKER:--wrap=cudaLaunchKernelExC)
endif()
set_tests_properties(test_peers PROPERTIES LABELS gpu RUN_SERIAL ON)

# On the GPU the definitions take most of the time, so the cases are shared out.
foreach(shard RANGE 7)
  add_test(NAME test_kernels_cuda_${shard} COMMAND test_kernels --device cuda --shard ${shard}/8)
  add_test(NAME test_kernels_portable_${shard} COMMAND test_kernels --device cuda --shard ${shard}/8)
  set_tests_properties(test_kernels_cuda_${shard} test_kernels_portable_${shard} PROPERTIES
    LABELS gpu SKIP_RETURN_CODE 77)
  set_tests_properties(test_kernels_portable_${shard} PROPERTIES ENVIRONMENT LATENS_PORTABLE_CUDA=1)
endforeach()

# Stands in for Mooncake's C library in tests/python/test_mooncake.py.
add_library(mooncake_store MODULE mooncake/forward.c)
target_include_directories(mooncake_store PRIVATE ../src)
target_link_libraries(mooncake_store PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

add_test(NAME test_offload_cuda COMMAND test_offload cuda)
set_tests_properties(test_offload_cuda PROPERTIES LABELS gpu SKIP_RETURN_CODE 77)
