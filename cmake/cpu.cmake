file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS src/kernels/cpu/*.c)
target_sources(latens PRIVATE ${cpu_sources})
