# A relocatable package for find_package and pkg-config.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/bandattn)

install(TARGETS bandattn bandattn_static EXPORT bandattn INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/bandattn.h TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT bandattn NAMESPACE bandattn:: FILE bandattn-targets.cmake DESTINATION ${package_dir})

if(NOT WIN32)
  set(system_libs "-lm -ldl -pthread")
endif()
set(uses_openmp OFF)
set(openmp_libs "")
if(OpenMP::OpenMP_C IN_LIST bandattn_links)
  set(uses_openmp ON)
  set(openmp_libs ${OpenMP_C_FLAGS})
endif()
if(BANDATTN_CUDA)
  set(gpu_libs "-L${CUDAToolkit_LIBRARY_DIR} -lcudart_static -ldl -lrt -lstdc++")
elseif(BANDATTN_HIP)
  set(gpu_libs ${BANDATTN_HIP_RUNTIME})
endif()
configure_file(cmake/bandattn-config.cmake.in bandattn-config.cmake @ONLY)
write_basic_package_version_file(bandattn-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/bandattn-config.cmake
              ${PROJECT_BINARY_DIR}/bandattn-config-version.cmake DESTINATION ${package_dir})

set(pc_to_lib ..)
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/bandattn.pc.in bandattn.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/bandattn.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
