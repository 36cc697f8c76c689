# What leaves the build folder: the two public libraries, and the rules that install and package them.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(public_dir ${PROJECT_BINARY_DIR}/public)
file(MAKE_DIRECTORY ${public_dir})

# Both libraries are one object: our code and the archives that it uses, with every name but latens_* made
# local. A caller's own json-c, OpenSSL or CUDA runtime therefore cannot clash with ours.
set(archives ${LATENS_LIBRARY_DEPENDENCIES})
list(FILTER archives INCLUDE REGEX "\\.a$")
set(system_libraries ${LATENS_LIBRARY_DEPENDENCIES})
list(FILTER system_libraries INCLUDE REGEX "\\.so$")
list(APPEND system_libraries -lpthread -ldl -lm)
if(TARGET CUDA::cudart_static)
  list(APPEND archives $<TARGET_FILE:CUDA::cudart_static>)
  list(APPEND system_libraries -lrt -lstdc++)
endif()

set(object ${public_dir}/latens.o)
add_custom_command(OUTPUT ${object} DEPENDS latens VERBATIM
  COMMAND ${CMAKE_LINKER} -r -d --force-group-allocation -o ${object}
          --whole-archive $<TARGET_FILE:latens> --no-whole-archive --start-group ${archives} --end-group
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=latens_* --strip-debug ${object})
add_custom_target(latens_object DEPENDS ${object})

add_library(latens_shared SHARED ${object})
add_library(latens_static STATIC ${object})
foreach(kind shared static)
  add_dependencies(latens_${kind} latens_object)
  set_target_properties(latens_${kind} PROPERTIES OUTPUT_NAME latens EXPORT_NAME ${kind} LINKER_LANGUAGE C
    LIBRARY_OUTPUT_DIRECTORY ${public_dir} ARCHIVE_OUTPUT_DIRECTORY ${public_dir})
  target_include_directories(latens_${kind} INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(latens_${kind} PRIVATE ${system_libraries})
endforeach()
# The linker's own names for the ends of sections would be exported too.
file(CONFIGURE OUTPUT ${public_dir}/exports.map CONTENT "{ global: latens_*; local: *; };")
target_link_options(latens_shared PRIVATE -Wl,--no-undefined -Wl,-z,noexecstack
  -Wl,--version-script=${public_dir}/exports.map)

# The MPI plug-in is found through the run path: beside the file in a wheel, and otherwise in lib/latens.
file(RELATIVE_PATH program_to_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(latens_program PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/${program_to_libraries}/latens")
set_target_properties(latens_shared PROPERTIES EXPORT_NAME latens VERSION ${PROJECT_VERSION} SOVERSION 1
  BUILD_RPATH $ORIGIN/.. INSTALL_RPATH "$ORIGIN;$ORIGIN/latens")
add_custom_target(latens_installed DEPENDS latens_program latens_shared latens_static)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/latens)
file(RELATIVE_PATH pkgconfig_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
list(JOIN system_libraries " " private_libraries)
configure_file(cmake/latens.pc.in ${public_dir}/latens.pc @ONLY)
write_basic_package_version_file(${public_dir}/latens-config-version.cmake COMPATIBILITY SameMajorVersion)

install(TARGETS latens_program)
install(TARGETS latens_shared latens_static EXPORT latens)
install(DIRECTORY include/latens TYPE INCLUDE)
install(EXPORT latens NAMESPACE latens:: FILE latens-config.cmake DESTINATION ${package_dir})
install(FILES ${public_dir}/latens-config-version.cmake DESTINATION ${package_dir})
install(FILES ${public_dir}/latens.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# A wheel cannot hold links, so its library has one name.
set(in_wheel DESTINATION latens/native COMPONENT wheel EXCLUDE_FROM_ALL)
install(TARGETS latens_program RUNTIME ${in_wheel})
install(FILES $<TARGET_FILE:latens_shared> RENAME liblatens.so ${in_wheel})
install(CODE [[file(RPATH_SET FILE "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/latens/native/liblatens.so" NEW_RPATH "$ORIGIN")]]
  COMPONENT wheel EXCLUDE_FROM_ALL)
if(TARGET latens_mpi)
  install(TARGETS latens_mpi LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/latens)
  install(TARGETS latens_mpi LIBRARY ${in_wheel})
endif()

# The dependencies are listed by hand: dpkg-shlibdeps would miss libcurl, which is opened at run time, and would
# make Open MPI a requirement.
execute_process(COMMAND getconf GNU_LIBC_VERSION OUTPUT_VARIABLE libc ERROR_QUIET)
string(REGEX MATCH "[0-9.]+" libc "${libc}")
file(WRITE ${public_dir}/triggers "activate-noawait ldconfig\n")
set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The Latens authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "${PROJECT_DESCRIPTION}")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "The latens program, and the C library with its headers.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libc6 (>= ${libc}), libgcc-s1, libstdc++6, libcurl4, ca-certificates")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "openmpi-bin, libzmq5")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${public_dir}/triggers)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)
