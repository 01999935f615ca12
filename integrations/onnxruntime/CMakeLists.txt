# It does not take Windows' wide paths, and Zig's linker cannot make a module for macOS.
if(WIN32 OR (APPLE AND CMAKE_CROSSCOMPILING))
  return()
endif()

# It needs nothing from ONNX Runtime to build: the runtime hands its functions to the plug-in.
add_library(bandattn_onnxruntime MODULE
  provider/factory.c provider/fallback.c provider/model_proto.c provider/operators.c
  provider/provider.c provider/report.c
  operators/attention.c operators/attention_inputs.c operators/group_query.c operators/multi_head.c
  operators/multi_head_node.c operators/present.c operators/scatter.c
  fusion/fused_kernel.c fusion/match.c fusion/written_out.c
  common/doubts.c common/graph.c common/masks.c common/run.c common/scan.c common/values.c
  common/view.c ../tally/tally.c)
target_include_directories(bandattn_onnxruntime PRIVATE . .. ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(bandattn_onnxruntime PRIVATE bandattn_static)
# A process may also hold another version of libbandattn; the two must not share symbols.
target_link_options(bandattn_onnxruntime PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
if(SKBUILD)
  install(TARGETS bandattn_onnxruntime DESTINATION bandattn)
  add_dependencies(_core bandattn_onnxruntime)
else()
  install(TARGETS bandattn_onnxruntime DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
