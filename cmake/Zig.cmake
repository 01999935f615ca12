# A toolchain for cross-compiling with the Clang and the system libraries of the ziglang package,
# which `make .venv/ready` installs. A preset names the target.

file(GLOB zig ${CMAKE_CURRENT_LIST_DIR}/../.venv/lib/python*/site-packages/ziglang/zig)
set(CMAKE_C_COMPILER ${zig} cc)
set(CMAKE_C_ARCHIVE_CREATE "${zig} ar qcs <TARGET> <OBJECTS>")
set(CMAKE_C_ARCHIVE_APPEND "${zig} ar qs <TARGET> <OBJECTS>")
set(CMAKE_C_ARCHIVE_FINISH "")
# By default Zig writes debug information, which doubles the time, and without optimisation, as in
# CMake's trial programs, it first compiles a sanitizer's runtime.
set(CMAKE_C_FLAGS_INIT "-g0 -fno-sanitize=undefined")
set(CMAKE_INSTALL_NAME_TOOL false CACHE FILEPATH "Needed only to install for macOS")
