# Each program is linked against the library as shipped, where it runs on every kernel that the CPU
# has. On x86 it is linked a second time against AVX-512 and AMX kernels built over emulation/.

include_directories(. ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
add_compile_definitions(SKIPPED=77)
add_library(test_support OBJECT
  support/accuracy.c support/backward.c support/calls.c support/forms.c support/generate.c
  support/gradient_accuracy.c support/outliers.c
  support/pages.c support/plain.c support/quantized.c support/tensors.c)

function(add_harness name library first_isa)
  add_library(${name} STATIC ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/support/check.c
              $<TARGET_OBJECTS:test_support>)
  target_compile_definitions(${name} PRIVATE FIRST_ISA=BANDATTN_ISA_${first_isa})
  target_link_libraries(${name} PUBLIC ${library} ${bandattn_system_links})
endfunction()

function(add_program name harness)
  add_executable(test_${name} ${ARGN})
  target_link_libraries(test_${name} PRIVATE ${harness})
  add_test(NAME ${name} COMMAND test_${name})
  # No test measures time. The timeout only ends a deadlock.
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 3600)
endfunction()

function(add_vec_test name needs cpu)
  add_library(vec_${name} OBJECT test_vec.c)
  foreach(property COMPILE_DEFINITIONS COMPILE_OPTIONS INCLUDE_DIRECTORIES)
    set_target_properties(vec_${name} PROPERTIES ${property} $<TARGET_PROPERTY:bandattn_${name},${property}>)
  endforeach()
  target_include_directories(vec_${name} PRIVATE .)
  add_program(vec_${name} native support/vec_main.c $<TARGET_OBJECTS:vec_${name}> $<TARGET_OBJECTS:${cpu}>)
  target_compile_definitions(test_vec_${name} PRIVATE NEEDS=${needs})
endfunction()

set(kernel_tests
  bits cases cost delta_rule dropout every_key extremes forms gradient_bits gradient_cases gradients
  indexer interrupt isolation key_blocks masks quantize quantized_cache random rowwise)
if(bandattn_x86)
  list(APPEND kernel_tests int16)
endif()
if(bandattn_x86 OR bandattn_arm)
  list(APPEND kernel_tests integer_decode)
endif()
if(NOT WIN32) # it forks
  list(APPEND kernel_tests process)
endif()
add_harness(native bandattn PORTABLE)
foreach(name IN LISTS kernel_tests ITEMS allocation band errors missing_keys)
  add_library(objects_${name} OBJECT test_${name}.c)
  add_program(${name} native $<TARGET_OBJECTS:objects_${name}>)
endforeach()
# The planner, the kernel tables and the tasks are hidden in the shared library.
add_harness(internal bandattn_static PORTABLE)
add_program(balance internal test_balance.c)
add_program(plan internal test_plan.c)
add_program(pool internal test_pool.c)
if(NOT WIN32) # they use POSIX threads, signals and folders
  add_program(two_step internal test_two_step.c)
  add_program(quota internal test_quota.c)
  target_compile_definitions(test_quota PRIVATE BUILD_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")
  add_library(objects_kernels OBJECT test_kernels.c)
  add_program(kernels internal $<TARGET_OBJECTS:objects_kernels>)
endif()
# Apple's linker has no --wrap. The order does not depend on the architecture, so qemu is spared.
if(NOT APPLE AND NOT CMAKE_CROSSCOMPILING)
  add_program(gradient_order internal test_gradient_order.c)
  target_link_options(test_gradient_order PRIVATE
                      LINKER:--wrap=ba_run_backward_tile,--wrap=ba_wait_a_little)
endif()
add_vec_test(portable 0 bandattn_cpu)

if(bandattn_arm)
  add_vec_test(neon BA_CPU_NEON bandattn_cpu)
elseif(bandattn_x86)
  add_vec_test(avx2 BA_CPU_AVX2 bandattn_cpu)
endif()

# A GPU or Windows build leaves the CPU's emulated kernels to the plain one.
if(bandattn_x86 AND BANDATTN_AVX512 AND NOT WIN32 AND NOT BANDATTN_CUDA AND NOT BANDATTN_HIP)
  # The compiler turns the software instructions' loops into AVX2, without which they are skipped.
  set(soft_flags ${avx2} -DBA_COMPACT $<$<CONFIG:Release>:-O2>)
  bandattn_kernels(bandattn_soft_avx512 avx512 VEC AVX512 FLAGS ${soft_flags})
  bandattn_kernels(bandattn_soft_amx amx VEC AVX512 FLAGS ${soft_flags}
                   SOURCES backward/backward_amx.c backward/backward_avx512_bf16.c decode/decode_avx512_bf16.c
                           prefill/prefill_amx.c prefill/prefill_avx512_bf16.c common/gemm_avx512_bf16.c)
  bandattn_kernels(bandattn_soft_avx512_vnni avx512_vnni VEC AVX512 SOURCES ${integer_kernels}
                   FLAGS ${soft_flags} -DBA_VNNI)
  bandattn_kernels(bandattn_soft_avx_vnni avx_vnni VEC AVX2 SOURCES ${integer_kernels}
                   FLAGS ${soft_flags} -DBA_VNNI -include ${CMAKE_CURRENT_SOURCE_DIR}/emulation/avx_vnni.h)
  target_include_directories(bandattn_soft_avx512_vnni BEFORE PRIVATE emulation)
  target_include_directories(bandattn_soft_avx512 BEFORE PRIVATE emulation)
  target_include_directories(bandattn_soft_amx BEFORE PRIVATE emulation)
  # clang-tidy already reads these sources, with the real instructions.
  set(soft_parts bandattn_soft_avx_vnni bandattn_soft_avx512 bandattn_soft_avx512_vnni bandattn_soft_amx)
  set_target_properties(${soft_parts} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_library(soft_cpu OBJECT emulation/amx.c emulation/cpu.c)
  set_source_files_properties(emulation/amx.c PROPERTIES COMPILE_OPTIONS "${avx2}")
  bandattn_library(bandattn_emulated STATIC
    bandattn_common bandattn_no_gpu soft_cpu
    bandattn_portable bandattn_avx2 bandattn_avx2_int16 ${soft_parts})
  add_harness(emulated bandattn_emulated AVX512)
  foreach(name IN LISTS kernel_tests ITEMS kernels)
    add_program(${name}_emulated emulated $<TARGET_OBJECTS:objects_${name}>)
  endforeach()
  add_vec_test(avx512 BA_CPU_AVX512 bandattn_cpu)
  add_vec_test(soft_avx512 BA_CPU_AVX2 soft_cpu)

  # The shipped binary on older CPUs. The sanitizers' shadow memory does not fit under qemu.
  find_program(QEMU qemu-x86_64)
  if(QEMU AND NOT CMAKE_C_FLAGS MATCHES "sanitize")
    add_test(NAME without_avx512 COMMAND ${QEMU} -cpu Nehalem,+xsave,+avx,+avx2,+fma,+f16c $<TARGET_FILE:test_process> avx2)
    add_test(NAME without_avx2 COMMAND ${QEMU} -cpu Nehalem $<TARGET_FILE:test_process> portable)
  else()
    add_test(NAME older_cpus_need_qemu COMMAND false)
    set_tests_properties(older_cpus_need_qemu PROPERTIES DISABLED ON)
  endif()
endif()

if(BANDATTN_CUDA OR BANDATTN_HIP)
  add_subdirectory(../gpu gpu)
endif()
