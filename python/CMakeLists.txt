find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])"
  OUTPUT_VARIABLE tvm_ffi OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

if(SKBUILD_SABI_VERSION)
  set(stable_abi USE_SABI ${SKBUILD_SABI_VERSION})
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON) # for clang-tidy
Python_add_library(_core MODULE ${stable_abi} WITH_SOABI
                   binding/arguments.c binding/module.c binding/tensors.c)
target_include_directories(_core SYSTEM PRIVATE ${tvm_ffi}/include)
target_link_libraries(_core PRIVATE bandattn_static)
# A process may also hold another version of libbandattn; the two must not share symbols.
target_link_options(_core PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
install(TARGETS _core DESTINATION bandattn)
