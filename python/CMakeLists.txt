find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

# Both packages carry dlpack.h. A wheel's build has the first; a machine without a network, torch.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(*(s.submodule_search_locations[0] \
    for s in map(u.find_spec, ('tvm_ffi', 'torch')) if s), sep=chr(59))"
  OUTPUT_VARIABLE packages OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_path(dlpack dlpack.h PATHS ${packages} PATH_SUFFIXES include/dlpack include/ATen
          NO_DEFAULT_PATH NO_CACHE REQUIRED)

if(SKBUILD_SABI_VERSION)
  set(stable_abi USE_SABI ${SKBUILD_SABI_VERSION})
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON) # for clang-tidy
set(route binding/route/fused.c binding/route/multi_head.c binding/route/route.c
          binding/route/torch_abi.c)
Python_add_library(_core MODULE ${stable_abi} WITH_SOABI ${route}
                   binding/arguments.c binding/module.c binding/signals.c binding/tally.c
                   binding/tensors.c ../integrations/tally/tally.c)
target_include_directories(_core SYSTEM PRIVATE ${dlpack})
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/integrations)
target_link_libraries(_core PRIVATE bandattn_static ${CMAKE_DL_LIBS})
# PyTorch's errors are C++ exceptions, which pass through a route's kernels.
set_source_files_properties(${route} PROPERTIES COMPILE_OPTIONS -fexceptions)
# A process may also hold another version of libbandattn; the two must not share symbols.
target_link_options(_core PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
if(SKBUILD)
  install(TARGETS _core DESTINATION bandattn)
  install(FILES _bandattn_startup.py bandattn-run.pth DESTINATION .)
else()
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY bandattn)
  file(COPY bandattn DESTINATION .)
endif()
