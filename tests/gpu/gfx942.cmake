# Debian's hipcc is too old for gfx942, but its clang 19 compiles the kernels alone for it. The device
# libraries there end at gfx940, whose file differs from gfx942's only in a version number.

find_program(CLANG_19 clang++-19)
find_path(DEVICE_LIBRARIES oclc_isa_version_940.bc
          PATHS ${rocm}/lib/${CMAKE_LIBRARY_ARCHITECTURE}/amdgcn/bitcode NO_DEFAULT_PATH)
if(CLANG_19 AND DEVICE_LIBRARIES AND NOT gfx942 IN_LIST CMAKE_HIP_ARCHITECTURES)
  set(libraries hip opencl ocml ockl oclc_abi_version_500 oclc_correctly_rounded_sqrt_on
      oclc_daz_opt_off oclc_finite_only_off oclc_isa_version_940 oclc_unsafe_math_off
      oclc_wavefrontsize64_on)
  list(TRANSFORM libraries REPLACE "(.+)" "--hip-device-lib=\\1.bc")
  bandattn_compile_hip(gfx942 SOURCES ${hip_sources}
    COMPILER ${CLANG_19} --offload-arch=gfx942 --cuda-device-only --no-gpu-bundle-output
             --rocm-path=${rocm} --hip-device-lib-path=${DEVICE_LIBRARIES} ${libraries})
  set_target_properties(compile_gfx942 PROPERTIES EXCLUDE_FROM_ALL OFF)
endif()
