# Runs the C tests on the GPU kernels: on the emulator, and on a GPU if the machine has one.

enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(gpu_tests bits cases dropout extremes forms gradient_bits gradient_cases gradients isolation
    quantize quantized_cache random rowwise)
set(layer ${PROJECT_SOURCE_DIR}/src/gpu/${bandattn_gpu})
list(TRANSFORM bandattn_gpu_sources PREPEND ${PROJECT_SOURCE_DIR}/src/ OUTPUT_VARIABLE sources)
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)

add_library(emulated_includes INTERFACE)
target_include_directories(emulated_includes INTERFACE emulator/${bandattn_gpu} emulator ${layer} ..)
# Kernels read shared memory through whatever type they like. A misaligned access traps, as on a GPU.
target_compile_options(emulated_includes INTERFACE
  -O2 -fno-strict-aliasing -fcf-protection=none -fsanitize=alignment -fsanitize-undefined-trap-on-error)
add_library(emulated_gpu OBJECT ${sources} emulator/${bandattn_gpu}/instructions.cpp emulator/machine.cpp)
target_link_libraries(emulated_gpu PRIVATE emulated_includes)
set_source_files_properties(emulator/${bandattn_gpu}/instructions.cpp PROPERTIES COMPILE_OPTIONS -O3)
bandattn_library(bandattn_on_emulator STATIC ${bandattn_parts} emulated_gpu)

add_harness(emulator bandattn_on_emulator PORTABLE)
add_harness(gpu bandattn PORTABLE)
target_compile_definitions(emulator PRIVATE ON_GPU)
target_compile_definitions(gpu PRIVATE ON_GPU)
target_sources(gpu PRIVATE memory_${bandattn_gpu}.c)
target_link_options(gpu INTERFACE LINKER:--undefined=share_with_device)

# The same source checks the fragment layer against the real instructions, and against the emulator's.
if(BANDATTN_CUDA)
  target_link_libraries(gpu PUBLIC CUDA::cudart_static)
  add_library(tiles OBJECT test_tiles.cu)
  target_include_directories(tiles PRIVATE ${layer})
  set_target_properties(tiles PROPERTIES CUDA_STANDARD 17)
  set(tiles_files $<TARGET_OBJECTS:tiles>)
else()
  target_link_libraries(gpu PUBLIC ${BANDATTN_HIP_RUNTIME})
  target_include_directories(gpu SYSTEM PRIVATE ${rocm}/include)
  target_compile_definitions(gpu PRIVATE __HIP_PLATFORM_AMD__)
  bandattn_compile_hip(tiles SOURCES tests/gpu/test_tiles.cu
                       COMPILER ${BANDATTN_HIPCC} ${hip_targets} -I${PROJECT_SOURCE_DIR}/tests/c)
  include(gfx942.cmake)
endif()
file(GENERATE OUTPUT test_tiles.cpp CONTENT "#include \"gpu/test_tiles.cu\"\n")
add_program(tiles_emulator emulator ${CMAKE_CURRENT_BINARY_DIR}/test_tiles.cpp)
add_program(tiles_gpu gpu ${tiles_files})
set_target_properties(test_tiles_gpu PROPERTIES LINKER_LANGUAGE CXX)
add_program(capture_emulator emulator test_capture.c)
add_program(itself_emulator emulator test_emulator.cpp)
add_program(unknown_types_emulator emulator test_unknown_types.cpp)
foreach(name tiles itself unknown_types)
  target_link_libraries(test_${name}_emulator PRIVATE emulated_includes)
endforeach()

foreach(name device models)
  add_library(objects_${name} OBJECT test_${name}.c)
  list(APPEND gpu_tests ${name})
endforeach()
foreach(name IN LISTS gpu_tests)
  add_program(${name}_emulator emulator $<TARGET_OBJECTS:objects_${name}>)
  add_program(${name}_gpu gpu $<TARGET_OBJECTS:objects_${name}>)
endforeach()

# Launches must block, because the tests read their results straight after a call.
list(TRANSFORM gpu_tests APPEND _gpu OUTPUT_VARIABLE on_gpu)
list(APPEND on_gpu tiles_gpu)
set_tests_properties(${on_gpu} PROPERTIES ENVIRONMENT "CUDA_LAUNCH_BLOCKING=1;HIP_LAUNCH_BLOCKING=1")
# These take gigabytes of the GPU's memory, so they run one at a time.
set_tests_properties(cases_gpu forms_gpu gradient_cases_gpu PROPERTIES RESOURCE_LOCK gigabytes)
list(TRANSFORM on_gpu PREPEND test_)
add_custom_target(gpu_tests DEPENDS ${on_gpu})

# All of this folder, and one test that the CPU's kernels run in such a build.
get_directory_property(targets BUILDSYSTEM_TARGETS)
add_custom_target(gpu_and_emulator_tests)
add_dependencies(gpu_and_emulator_tests ${targets} test_cases)
