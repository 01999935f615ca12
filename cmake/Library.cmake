# The library, built from object libraries so that the tests can link it a second time with
# software versions of the instructions that a CPU may lack.

if(WIN32)
  set(bandattn_os runtime/os_windows.c)
else()
  set(bandattn_os runtime/os_posix.c)
  find_package(Threads REQUIRED)
  set(bandattn_system_links Threads::Threads m ${CMAKE_DL_LIBS})
endif()
set(bandattn_links ${bandattn_system_links})
# A wheel links no OpenMP runtime: see src/runtime/openmp.h.
if(BANDATTN_OPENMP AND NOT SKBUILD)
  find_package(OpenMP COMPONENTS C)
  if(OpenMP_C_FOUND)
    list(APPEND bandattn_links OpenMP::OpenMP_C)
  endif()
endif()

function(bandattn_objects target)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/src/)
  add_library(${target} OBJECT ${ARGN})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${target} PRIVATE BANDATTN_BUILDING)
endfunction()

# Only these files get instruction-set flags. The rest runs on any CPU of the architecture.
function(bandattn_kernels target isa)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "VEC" "SOURCES;FLAGS")
  if(NOT arg_SOURCES)
    set(arg_SOURCES backward/backward_fma.c convert.c decode/decode_fma.c prefill/prefill_fma.c
                    delta_rule/delta_rule_fma.c indexer/indexer_fma.c
                    common/cache_rows.c common/dropout_mask.c common/gemm_fma.c)
  endif()
  list(TRANSFORM arg_SOURCES PREPEND cpu/kernels/)
  bandattn_objects(${target} ${arg_SOURCES})
  target_compile_definitions(${target} PRIVATE BA_ISA=${isa} BA_VEC_${arg_VEC})
  target_compile_options(${target} PRIVATE ${arg_FLAGS})
endfunction()

bandattn_objects(bandattn_common
  api/append.c api/attention.c api/backward.c api/context.c api/delta_rule.c api/dequantize.c
  api/error.c api/indexer.c api/key_ranges.c api/merge.c api/plan.c api/rotary.c api/version.c
  api/checks/args.c api/checks/band.c api/checks/cache.c api/checks/form.c api/checks/format.c
  api/checks/gradients.c api/checks/key_blocks.c api/checks/number.c api/checks/tokens.c
  api/checks/delta_args.c api/checks/overlap.c api/checks/tensor.c
  cpu/dispatch.c cpu/job.c
  cpu/backward/backward.c cpu/backward/backward_task.c
  cpu/blocks/block_iterator.c cpu/blocks/mask_bits.c cpu/blocks/mask_summary.c
  cpu/blocks/selection.c cpu/blocks/tile_rows.c
  cpu/forward/forward.c cpu/forward/plan.c cpu/forward/task.c
  cpu/delta_rule/delta_rule.c cpu/indexer/indexer.c cpu/indexer/indexer_task.c cpu/indexer/top_keys.c
  cpu/rowwise/append.c cpu/rowwise/dequantize.c cpu/rowwise/merge.c cpu/rowwise/parallel_rows.c
  cpu/rowwise/rotary.c
  reference/delta_rule.c reference/gradients.c reference/indexer.c reference/reference.c reference/row.c
  runtime/openmp.c runtime/pool.c runtime/process.c runtime/spare_memory.c
  runtime/threads.c ${bandattn_os})
target_link_libraries(bandattn_common PRIVATE ${bandattn_links})
if(BANDATTN_OPENMP AND SKBUILD AND NOT WIN32)
  target_compile_definitions(bandattn_common PRIVATE BA_BORROWS_OPENMP)
endif()
if(BANDATTN_BUILD_TESTS)
  target_compile_options(bandattn_common PRIVATE -g) # for the check of the ABI
endif()
bandattn_objects(bandattn_cpu runtime/cpu.c)
bandattn_kernels(bandattn_portable portable VEC PORTABLE)
set(bandattn_parts bandattn_common bandattn_cpu bandattn_portable)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(bandattn_x86 ON)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  bandattn_kernels(bandattn_avx2 avx2 VEC AVX2 FLAGS ${avx2})
  set(integer_kernels codes/decode_codes.c int16/prefill_int16.c)
  bandattn_kernels(bandattn_avx2_int16 avx2_int16 VEC AVX2 SOURCES ${integer_kernels} FLAGS ${avx2})
  bandattn_kernels(bandattn_avx_vnni avx_vnni VEC AVX2 SOURCES ${integer_kernels}
                   FLAGS ${avx2} -mavxvnni -DBA_VNNI)
  list(APPEND bandattn_parts bandattn_avx2 bandattn_avx2_int16 bandattn_avx_vnni)
  if(BANDATTN_AVX512)
    bandattn_kernels(bandattn_avx512 avx512 VEC AVX512 FLAGS ${avx512})
    bandattn_kernels(bandattn_amx amx VEC AVX512
                     SOURCES backward/backward_amx.c prefill/prefill_amx.c
                     FLAGS ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
    bandattn_kernels(bandattn_avx512_bf16 avx512_bf16 VEC AVX512
                     SOURCES backward/backward_avx512_bf16.c decode/decode_avx512_bf16.c
                             prefill/prefill_avx512_bf16.c common/gemm_avx512_bf16.c
                     FLAGS ${avx512} -mavx512bf16)
    bandattn_kernels(bandattn_avx512_vnni avx512_vnni VEC AVX512 SOURCES ${integer_kernels}
                     FLAGS ${avx512} -mavx512vnni -DBA_VNNI)
    list(APPEND bandattn_parts bandattn_avx512 bandattn_avx512_vnni bandattn_avx512_bf16 bandattn_amx)
  else()
    target_compile_definitions(bandattn_common PRIVATE BA_WITHOUT_AVX512)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(bandattn_arm ON)
  bandattn_kernels(bandattn_neon neon VEC NEON)
  set(with_bf16 -march=armv8.2-a+bf16)
  set(with_dot -march=armv8.2-a+dotprod)
  if(APPLE)
    set(with_dot -mcpu=generic+dotprod)
    set(with_bf16 -mcpu=generic+bf16) # the one spelling that both Clang and Zig take
  endif()
  bandattn_kernels(bandattn_neon_bf16 neon_bf16 VEC NEON
                   SOURCES backward/backward_neon_bf16.c prefill/prefill_neon_bf16.c
                   FLAGS ${with_bf16})
  bandattn_kernels(bandattn_neon_dot neon_dot VEC NEON SOURCES codes/decode_codes.c FLAGS ${with_dot})
  list(APPEND bandattn_parts bandattn_neon bandattn_neon_dot bandattn_neon_bf16)
endif()

set(bandattn_gpu_sources forward.cu backward.cu rowwise.cu)
list(TRANSFORM bandattn_gpu_sources PREPEND gpu/)
bandattn_objects(bandattn_no_gpu gpu/absent.c)
if(BANDATTN_CUDA AND BANDATTN_HIP)
  message(FATAL_ERROR "A build has one GPU back end: turn off BANDATTN_CUDA or BANDATTN_HIP")
elseif(BANDATTN_CUDA)
  include(cmake/Cuda.cmake)
  set(bandattn_gpu cuda)
elseif(BANDATTN_HIP)
  include(cmake/Hip.cmake)
  set(bandattn_gpu hip)
else()
  set(bandattn_gpu no_gpu)
endif()

function(bandattn_library target type)
  add_library(${target} ${type})
  foreach(part IN LISTS ARGN)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${part}>)
  endforeach()
  add_dependencies(${target} ${ARGN})
  target_include_directories(${target} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${target} PRIVATE ${bandattn_links})
endfunction()

bandattn_library(bandattn SHARED ${bandattn_parts} bandattn_${bandattn_gpu})
bandattn_library(bandattn_static STATIC ${bandattn_parts} bandattn_${bandattn_gpu})
if(NOT SKBUILD) # a wheel cannot hold symbolic links
  set_target_properties(bandattn PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
endif()
set_target_properties(bandattn_static PROPERTIES EXPORT_NAME static)
if(WIN32) # the DLL's import library takes the plain name
  set_target_properties(bandattn PROPERTIES PREFIX "")
else()
  set_target_properties(bandattn_static PROPERTIES OUTPUT_NAME bandattn)
endif()
add_library(bandattn::bandattn ALIAS bandattn)
add_library(bandattn::static ALIAS bandattn_static)
