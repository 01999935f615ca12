# A toolchain for building stock ggml and llama.cpp for Windows with Debian's MinGW.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_C_COMPILER x86_64-w64-mingw32-gcc-posix)
set(CMAKE_CXX_COMPILER x86_64-w64-mingw32-g++-posix)

# This GCC does not align the stack for AVX.
set(CMAKE_C_FLAGS_INIT -Wa,-muse-unaligned-vector-move)
set(CMAKE_CXX_FLAGS_INIT -Wa,-muse-unaligned-vector-move,-mbig-obj)

# Its headers lack the names for a thread's power throttling. Those for a process's are alike.
foreach(name STATE CURRENT_VERSION EXECUTION_SPEED)
  string(APPEND CMAKE_C_FLAGS_INIT " -DTHREAD_POWER_THROTTLING_${name}=PROCESS_POWER_THROTTLING_${name}")
endforeach()
