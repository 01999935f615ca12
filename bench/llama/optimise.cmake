# Included into llama.cpp's own build, which takes several times as long if all of it is optimised.
# What runs for each token keeps the flags of a release build: ggml, and libllama's batches, graphs
# and KV cache. Loading a model, parsing arguments and serving HTTP are never timed.

add_compile_options("$<$<NOT:$<IN_LIST:$<TARGET_PROPERTY:NAME>,ggml;ggml-base;ggml-cpu>>:-O0>")

set(timed batch context graph hparams kv-cache memory)
list(TRANSFORM timed REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/llama-\\0.cpp")
cmake_language(DEFER CALL set_source_files_properties ${timed} TARGET_DIRECTORY llama
               PROPERTIES COMPILE_OPTIONS -O3)

# It spends most of its time drawing random inputs.
if(LLAMA_BUILD_TESTS)
  cmake_language(DEFER CALL target_compile_options test-backend-ops PRIVATE -O1)
endif()
