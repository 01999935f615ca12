# It does not take Windows' wide paths, and Zig's linker cannot make a module for macOS.
if(WIN32 OR (APPLE AND CMAKE_CROSSCOMPILING))
  return()
endif()

# Only ONNX Runtime's headers are needed: the runtime hands its functions to the plug-in.
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_ep_c_api.h
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)
if(NOT ONNXRUNTIME_INCLUDE_DIR)
  message(STATUS "No ONNX Runtime headers on CMAKE_PREFIX_PATH: its plug-in is left out")
  return()
endif()
file(STRINGS ${ONNXRUNTIME_INCLUDE_DIR}/onnxruntime_c_api.h api REGEX "^#define ORT_API_VERSION")
string(REGEX MATCH "[0-9]+" api "${api}")
if(api LESS 24)
  message(WARNING "The ONNX Runtime headers are of 1.${api}: its plug-in needs 1.24, and is left out")
  return()
endif()

add_library(bandattn_onnxruntime MODULE
  provider/factory.c provider/fallback.c provider/model_proto.c provider/operators.c
  provider/provider.c provider/report.c
  operators/attention.c operators/attention_inputs.c operators/group_query.c operators/multi_head.c
  operators/multi_head_node.c operators/present.c operators/scatter.c
  fusion/fused_kernel.c fusion/match.c fusion/written_out.c
  common/doubts.c common/graph.c common/masks.c common/run.c common/scan.c common/values.c
  common/view.c)
target_include_directories(bandattn_onnxruntime PRIVATE .)
target_include_directories(bandattn_onnxruntime SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_link_libraries(bandattn_onnxruntime PRIVATE bandattn_static)
# A process may also hold another version of libbandattn; the two must not share symbols.
target_link_options(bandattn_onnxruntime PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
if(SKBUILD)
  install(TARGETS bandattn_onnxruntime DESTINATION bandattn)
  add_dependencies(_core bandattn_onnxruntime)
else()
  install(TARGETS bandattn_onnxruntime DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
