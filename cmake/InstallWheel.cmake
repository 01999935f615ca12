# The C library inside the wheel: the header, the shared library, and what CMake and pkg-config need
# to find them. All lie in the Python package's folder.

include(CMakePackageConfigHelpers)

install(TARGETS bandattn EXPORT bandattn DESTINATION bandattn INCLUDES DESTINATION bandattn)
install(FILES include/bandattn.h DESTINATION bandattn)
install(EXPORT bandattn NAMESPACE bandattn:: FILE bandattn-config.cmake DESTINATION bandattn/cmake)
write_basic_package_version_file(bandattn-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/bandattn-config-version.cmake DESTINATION bandattn/cmake)

# CMake searches the share/ beside each bin/ on the PATH, so it finds an active environment's.
set(searched ${SKBUILD_DATA_DIR}/share/cmake/bandattn)
install(FILES cmake/environment-config.cmake RENAME bandattn-config.cmake DESTINATION ${searched})
install(FILES ${PROJECT_BINARY_DIR}/bandattn-config-version.cmake DESTINATION ${searched})

# The loader never searches this folder, so programs record it.
set(pc_to_lib .)
set(pc_to_include .)
set(pc_run_path " -Wl,-rpath,\${libdir}")
configure_file(cmake/bandattn.pc.in bandattn.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/bandattn.pc DESTINATION bandattn)
