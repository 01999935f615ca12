# The ceilings are a shared library so that the Python benchmark can load them too.
if(NOT OpenMP::OpenMP_C IN_LIST bandattn_links)
  return()
endif()
add_library(bench_ceiling SHARED ceiling.c)
set_target_properties(bench_ceiling PROPERTIES C_VISIBILITY_PRESET default)
target_compile_options(bench_ceiling PRIVATE -ffp-contract=fast)
target_link_libraries(bench_ceiling PRIVATE bandattn OpenMP::OpenMP_C)

add_executable(bench_kernel kernel.c)
target_include_directories(bench_kernel PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(bench_kernel PRIVATE bandattn bench_ceiling m ${CMAKE_DL_LIBS})
