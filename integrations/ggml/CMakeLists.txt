# Three ways into ggml: a back end that is copied beside its own, on every system; and on Linux a
# preload, and an archive for static and source builds. None needs anything from ggml to build.
include_directories(${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ..)
string(REPLACE runtime/os_ system_ system ${bandattn_os})
add_library(bandattn_ggml_common OBJECT
            classify.c delta_rule_node.c host.c indexer_node.c node.c operator.c outcomes.c
            report.c team.c ${system} ../tally/closing_line.c ../tally/tally.c)

# The plug-in runs on ggml's threads, and must not bring an OpenMP or GPU runtime into its host. So
# it holds the library's objects with the one file that uses OpenMP compiled again without it.
bandattn_objects(bandattn_no_openmp runtime/openmp.c)
set(parts ${bandattn_parts} bandattn_no_gpu)
list(TRANSFORM parts REPLACE ".+" "$<FILTER:$<TARGET_OBJECTS:\\0>,EXCLUDE,runtime/openmp[.]c>"
     OUTPUT_VARIABLE objects)
list(APPEND objects $<TARGET_OBJECTS:bandattn_no_openmp> $<TARGET_OBJECTS:bandattn_ggml_common>)

function(add_module target exports)
  if(APPLE) # Zig cannot link a bundle, and ggml opens a dylib just as well under a bundle's name
    add_library(${target} SHARED ${ARGN} ${objects})
    set_target_properties(${target} PROPERTIES SUFFIX .so)
  else()
    add_library(${target} MODULE ${ARGN} ${objects})
  endif()
  target_compile_definitions(${target} PRIVATE BANDATTN_BUILDING)
  target_link_libraries(${target} PRIVATE ${bandattn_system_links})
  target_link_options(${target} PRIVATE
    $<$<PLATFORM_ID:Linux>:LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/${exports}>)
  if(SKBUILD)
    install(TARGETS ${target} DESTINATION bandattn)
  else()
    install(TARGETS ${target} DESTINATION ${CMAKE_INSTALL_LIBDIR}${install_folder})
  endif()
  if(SKBUILD OR BANDATTN_PYTHON)
    add_dependencies(_core ${target})
  endif()
  if(BANDATTN_PYTHON AND NOT SKBUILD)
    add_custom_command(TARGET ${target} POST_BUILD COMMAND ${CMAKE_COMMAND} -E copy
                       $<TARGET_FILE:${target}> ${PROJECT_BINARY_DIR}/python/bandattn)
  endif()
endfunction()

# In the prefix's lib/ itself, it would enter a ggml that is installed there unasked.
set(install_folder /bandattn)
add_module(ggml-cpu-bandattn back_end/exports.map back_end/graph.c back_end/hooks.c back_end/score.c)
if(WIN32)
  set_target_properties(ggml-cpu-bandattn PROPERTIES PREFIX "")
endif()

if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  return()
endif()
set(install_folder "")
add_module(bandattn_ggml exports.map preload.c runner.c)

if(NOT SKBUILD)
  add_library(bandattn_ggml_static STATIC linked.c wrap.c ${objects})
  set_target_properties(bandattn_ggml_static PROPERTIES OUTPUT_NAME bandattn_ggml)
  install(TARGETS bandattn_ggml_static DESTINATION ${CMAKE_INSTALL_LIBDIR})
  install(FILES bandattn_ggml.h TYPE INCLUDE)
endif()
