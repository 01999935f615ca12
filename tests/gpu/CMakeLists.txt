# The C tests once more on the GPU kernels: on the emulator, and on a GPU if the machine has one.

enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(gpu_tests cases dropout extremes forms gradient_bits gradient_cases gradients random rowwise)
list(TRANSFORM bandattn_gpu_sources PREPEND ${PROJECT_SOURCE_DIR}/src/ OUTPUT_VARIABLE sources)
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)

add_library(emulated_gpu OBJECT ${sources} emulator/instructions.cpp emulator/machine.cpp)
target_include_directories(emulated_gpu PUBLIC emulator ${PROJECT_SOURCE_DIR}/src/gpu/cuda)
# Kernels read shared memory through whatever type they like. A misaligned access traps, as on a GPU.
target_compile_options(emulated_gpu PRIVATE
  -O2 -fno-strict-aliasing -fcf-protection=none -fsanitize=alignment -fsanitize-undefined-trap-on-error)
bandattn_library(bandattn_on_emulator STATIC ${bandattn_parts} emulated_gpu)

add_harness(emulator bandattn_on_emulator bandattn_cpu PORTABLE)
add_harness(cuda bandattn bandattn_cpu PORTABLE)
target_compile_definitions(emulator PRIVATE ON_GPU)
target_compile_definitions(cuda PRIVATE ON_GPU)
target_sources(cuda PRIVATE host_memory.c)
target_link_libraries(cuda PUBLIC CUDA::cudart_static)

add_library(objects_device OBJECT test_device.c)
foreach(name IN LISTS gpu_tests ITEMS device)
  foreach(harness emulator cuda)
    add_program(${name}_${harness} ${harness} $<TARGET_OBJECTS:objects_${name}>)
    set_tests_properties(${name}_${harness} PROPERTIES LABELS ${harness})
  endforeach()
  target_link_options(test_${name}_cuda PRIVATE LINKER:--undefined=share_with_device)
  # The tests read their results straight after a call.
  set_tests_properties(${name}_cuda PROPERTIES ENVIRONMENT CUDA_LAUNCH_BLOCKING=1)
endforeach()

add_program(emulator_itself emulator test_emulator.cpp)
target_include_directories(test_emulator_itself PRIVATE emulator)
set_tests_properties(emulator_itself PROPERTIES LABELS emulator)

# The same source checks the tile layer against the real instructions, and against the emulator's.
add_program(tiles_cuda cuda test_tiles.cu)
target_include_directories(test_tiles_cuda PRIVATE ${PROJECT_SOURCE_DIR}/src/gpu/cuda)
set_target_properties(test_tiles_cuda PROPERTIES CUDA_STANDARD 17)
set_tests_properties(tiles_cuda PROPERTIES LABELS cuda ENVIRONMENT CUDA_LAUNCH_BLOCKING=1)
target_link_options(test_tiles_cuda PRIVATE LINKER:--undefined=share_with_device)
file(GENERATE OUTPUT test_tiles.cpp CONTENT "#include \"gpu/test_tiles.cu\"\n")
add_program(tiles_emulator emulator ${CMAKE_CURRENT_BINARY_DIR}/test_tiles.cpp)
target_include_directories(test_tiles_emulator PRIVATE emulator ${PROJECT_SOURCE_DIR}/src/gpu/cuda ..)
set_tests_properties(tiles_emulator PROPERTIES LABELS emulator)

list(TRANSFORM gpu_tests REPLACE "(.+)" "test_\\1_cuda" OUTPUT_VARIABLE programs)
add_custom_target(gpu_tests DEPENDS ${programs} test_device_cuda test_tiles_cuda)
