# Stock ggml, compiled once and linked in each of the ways that the plug-in gets into it.
cmake_minimum_required(VERSION 3.21)
project(bandattn_ggml_tests C CXX)

set(GGML_SOURCE "" CACHE PATH "The ggml folder of llama.cpp")
set(PLUG_IN_DIR "" CACHE PATH "The folder in which libbandattn_ggml.a was built")
set(plug_in_source ${PROJECT_SOURCE_DIR}/../../integrations/ggml)
set(archive ${PLUG_IN_DIR}/libbandattn_ggml.a)

# Nothing here is timed, and the matrix products are not used, so the build is kept short.
set(CMAKE_BUILD_TYPE Release)
set(CMAKE_C_FLAGS_RELEASE -O1)
set(CMAKE_CXX_FLAGS_RELEASE "-O0 -w -DNDEBUG")
set(GGML_LLAMAFILE OFF CACHE BOOL "")
set(GGML_CPU_REPACK OFF CACHE BOOL "")
set(BUILD_SHARED_LIBS ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(WIN32) # as llama.cpp's releases are, with a back end that is loaded
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  set(GGML_BACKEND_DL ON CACHE BOOL "")
  set(GGML_NATIVE OFF CACHE BOOL "")
  set(GGML_OPENMP OFF CACHE BOOL "")
endif()
add_subdirectory(${GGML_SOURCE} ggml EXCLUDE_FROM_ALL)
target_compile_options(ggml-base PRIVATE -w)
if(WIN32)
  add_executable(driver_registry calls.c registry_driver.c)
  target_link_libraries(driver_registry PRIVATE ggml)
  add_dependencies(driver_registry ggml-cpu)
  return()
endif()
set(cpu ${GGML_SOURCE}/src/ggml-cpu)
set_source_files_properties(${cpu}/ops.cpp ${cpu}/vec.cpp TARGET_DIRECTORY ggml-cpu
                            PROPERTIES COMPILE_OPTIONS -O1)

find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED)
link_libraries(Threads::Threads m ${CMAKE_DL_LIBS})
set(cpu_objects $<TARGET_OBJECTS:ggml-cpu>)
set(other_cpu_objects $<FILTER:${cpu_objects},EXCLUDE,ggml-cpu[.]c[.]o>)

# ggml-cpu.c has the threads and the call of the operator. These copies use ggml's own thread pool.
function(add_cpu_core target source)
  add_library(${target} OBJECT ${source})
  target_compile_definitions(${target} PRIVATE
    $<FILTER:$<TARGET_PROPERTY:ggml-cpu,COMPILE_DEFINITIONS>,EXCLUDE,GGML_USE_OPENMP>)
  target_compile_options(${target} PRIVATE -fPIC $<TARGET_PROPERTY:ggml-cpu,COMPILE_OPTIONS>)
  target_include_directories(${target} PRIVATE
    ${plug_in_source} $<TARGET_PROPERTY:ggml-cpu,INCLUDE_DIRECTORIES>)
endfunction()
add_cpu_core(pool_core ${cpu}/ggml-cpu.c)

# The edit that docs/llama-cpp.md asks of a source build.
set(call "ggml_compute_forward_flash_attn_ext(params, tensor);")
file(READ ${cpu}/ggml-cpu.c text)
string(REPLACE "${call}" "if (!bandattn_ggml_flash_attn_ext(params, tensor)) ${call}" text "${text}")
file(WRITE ${PROJECT_BINARY_DIR}/edited.c.new "#include <bandattn_ggml.h>\n${text}")
configure_file(${PROJECT_BINARY_DIR}/edited.c.new edited.c COPYONLY)
add_cpu_core(edited_core ${PROJECT_BINARY_DIR}/edited.c)

add_library(static_ggml STATIC ${cpu_objects} $<TARGET_OBJECTS:ggml-base>)
add_library(edited_ggml STATIC
  ${other_cpu_objects} $<TARGET_OBJECTS:edited_core> $<TARGET_OBJECTS:ggml-base>)
foreach(target static_ggml edited_ggml)
  target_link_libraries(${target} PUBLIC OpenMP::OpenMP_CXX)
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
endforeach()

# The registry with no back end linked in, as GGML_BACKEND_DL makes it.
get_target_property(registry_sources ggml SOURCES)
list(TRANSFORM registry_sources PREPEND ${GGML_SOURCE}/src/)
add_library(empty_registry OBJECT ${registry_sources})
target_compile_features(empty_registry PRIVATE cxx_std_17)
target_link_libraries(empty_registry PUBLIC ggml-base)

# Preloaded, this gives every tensor a name as long as stable-diffusion.cpp's.
add_library(long_names MODULE ${GGML_SOURCE}/src/ggml.c)
target_compile_definitions(long_names PRIVATE
  GGML_MAX_NAME=160 $<TARGET_PROPERTY:ggml-base,COMPILE_DEFINITIONS>)
target_compile_options(long_names PRIVATE -O0)
target_include_directories(long_names PRIVATE $<TARGET_PROPERTY:ggml-base,INCLUDE_DIRECTORIES>)
target_link_libraries(long_names PRIVATE ggml-base)

# The rest is ours, and is linted.
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wshadow -Werror)
add_compile_definitions(_GNU_SOURCE)
include_directories(SYSTEM ${GGML_SOURCE}/include ${GGML_SOURCE}/src ${cpu})

add_library(layout OBJECT layout.c)
target_include_directories(layout PRIVATE ${plug_in_source})

# Back ends for dlopen, as GGML_BACKEND_DL makes them.
function(add_back_end name)
  add_library(ggml-cpu-${name} MODULE ${other_cpu_objects} $<TARGET_OBJECTS:pool_core>
              loadable.c forks.c)
  target_link_libraries(ggml-cpu-${name} PRIVATE ggml-base)
  target_compile_definitions(ggml-cpu-${name} PRIVATE FORK_${name} ${ARGN})
  set_target_properties(ggml-cpu-${name} PROPERTIES LINKER_LANGUAGE CXX)
endfunction()
foreach(name pool types layout node)
  add_back_end(${name})
endforeach()
add_back_end(unsupported SCORE=0)
add_back_end(good SCORE=1)
add_back_end(best SCORE=9)
add_library(six_arguments MODULE six_arguments.c)

add_library(calls OBJECT calls.c)
function(add_driver name)
  add_executable(driver_${name} driver.c)
  target_link_libraries(driver_${name} PRIVATE calls ${ARGN})
endfunction()
add_driver(shared ggml-cpu ggml-base)
add_driver(static static_ggml)
add_driver(wrapped static_ggml ${archive} -Wl,--wrap=ggml_compute_forward_flash_attn_ext)
add_driver(edited edited_ggml ${archive})
add_driver(dlopen ggml-base)
target_compile_definitions(driver_dlopen PRIVATE USE_DLOPEN)
add_executable(driver_registry registry_driver.c)
target_link_libraries(driver_registry PRIVATE calls empty_registry)
add_executable(driver_linked_registry registry_driver.c)
target_link_libraries(driver_linked_registry PRIVATE calls ggml)
add_executable(softmax softmax.c)
target_link_libraries(softmax PRIVATE ggml)
