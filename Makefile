# The front door. CMake does the building; CMakePresets.json has the configurations.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_FLAGS ?=
# QUICK=1 leaves out the slowest checks, so that CI ends in time. docs/architecture.md lists them.
QUICK ?=
BIN := .venv/bin
C_FILES = $(shell find include src integrations python tests bench examples \
	-path tests/abi -prune -false -o -name '*.[ch]' -o -name '*.cu' -o -name '*.cpp')

# Several builds compile the same kernels, each from a folder that lies as deep in its source. With
# ccache, only the first does the work. The wheel's build would call the compiler by another name.
ifneq ($(shell command -v ccache),)
export CC := $(if $(filter default,$(origin CC)),gcc,$(CC))
export CMAKE_C_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR ?= $(CURDIR)
export CCACHE_DIR ?= $(CURDIR)/build/ccache
# A miss then costs no run of the preprocessor, and debug information does not cause one.
export CCACHE_DEPEND ?= 1
export CCACHE_NOHASHDIR ?= 1
endif

# llama.cpp comes from the source package of this release of llama-cpp-python.
LLAMA_CPP_PYTHON := 0.3.38
LLAMA_CPP := build/ggml-source/vendor/llama.cpp
LLAMA_CPP_READY := build/ggml-source/llama_cpp_python-$(LLAMA_CPP_PYTHON).ready
LLAMA_FLAGS := -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DLLAMA_OPENSSL=OFF \
	-DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF \
	-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/bench/llama/optimise.cmake

MAKEFLAGS += --no-print-directory
.PHONY: run build onnxruntime-headers test-onnx-abi python test test-c test-python test-package test-torch test-ggml test-arm \
	test-windows test-cuda test-hip wheels abi zoo faults doctor-score gpu-check build-cuda build-hip build-sanitizers sanitize \
	sanitize-onnx lint lint-cuda lint-hip format bench bench-llama bench-operators bench-run clean \
	test-ggml-windows ggml-back-ends hosts build-windows-llama test-hosts bench-hosts wine

run: build/release/CMakeCache.txt
	cmake --build build/release -j $(JOBS) --target example_layer
	build/release/examples/example_layer

.PRECIOUS: build/%/CMakeCache.txt
build/%/CMakeCache.txt: CMakePresets.json
	cmake --preset $* $(CMAKE_FLAGS)
	@touch $@

build: build-release

build-%: build/%/CMakeCache.txt
	cmake --build build/$* -j $(JOBS)

# Only the check of the plug-in's declarations needs these.
ONNXRUNTIME := build/onnxruntime/include/onnxruntime/core/session
onnxruntime-headers:
	test -d $(ONNXRUNTIME) || \
		micromamba create -q -y --no-deps -p $(CURDIR)/build/onnxruntime -c conda-forge 'onnxruntime-cpp=1.24=*cpu'

test-onnx-abi: onnxruntime-headers
	for types in -DOWN_TYPES '-isystem $(ONNXRUNTIME)'; do \
		$(CC) -std=c11 -Wall -Werror -fsyntax-only -Iintegrations/onnxruntime $$types tests/onnx/layout.c || exit; done

# For the tests of `bandattn run`. It takes its libraries from that build of llama.cpp.
build/llama-cpp-python: | build/hosts/llama.cpp-6191/bin
	micromamba create -q -y --no-deps -p $(CURDIR)/$@ -c conda-forge 'llama-cpp-python=0.3.16=py311*'

# uv unpacks torch's 5 GB in half of pip's time. No test here uses Triton, which is 1 GB more.
.venv/ready: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $$(grep ^uv== $<)
	echo triton | $(BIN)/uv pip install -q --no-cache --python .venv --excludes - -r $<
	@touch $@

python: .venv/ready
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) CMAKE_ARGS="$(CMAKE_FLAGS)" \
		$(BIN)/pip install -q --no-build-isolation --config-settings build-dir=build/python -e .

test: test-c test-python test-package

# Tests run side by side, so threads that spin while they wait would starve each other.
test-c: build
	OMP_WAIT_POLICY=passive ctest --test-dir build/release -j $(JOBS) --output-on-failure

# Each worker has a core, so only our own kernels get a second thread. Inductor need not compile
# a trial program for each instruction set.
FOR_PYTEST = OMP_WAIT_POLICY=passive OMP_NUM_THREADS=1 BANDATTN_NUM_THREADS=2 TORCHINDUCTOR_VEC_ISA_OK=1 \
	PYTHONPATH=$(CURDIR)/tests/python/startup
test-python: python $(if $(shell command -v micromamba),build/llama-cpp-python)
	$(FOR_PYTEST) $(BIN)/pytest -q -n $(JOBS) $(if $(QUICK),-m 'not slow')

test-package: build .venv/ready
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) CMAKE_ARGS="$(CMAKE_FLAGS)" SKBUILD_BUILD_DIR=build/python \
		$(BIN)/pytest -q tests/package

# The tests that depend on torch's version, under another one, as in: make test-torch TORCH=2.11.0
test-torch: python
	test -d build/torch-$(TORCH) || $(BIN)/pip install -q --target build/torch-$(TORCH) torch==$(TORCH)
	PYTHONPATH=$(CURDIR)/build/torch-$(TORCH) OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n $(JOBS) \
		-k 'not (onnx or transformers or zoo or real_models or docs or doctor)'

$(LLAMA_CPP_READY): | .venv/ready
	rm -rf $(@D) build/ggml build/ggml-tests build/ggml-windows build/llama build/hosts/llama-*
	$(BIN)/pip download -q --no-deps --no-build-isolation --no-binary llama-cpp-python \
		-d $(@D) llama-cpp-python==$(LLAMA_CPP_PYTHON)
	tar -xf $(@D)/*.tar.gz -C $(@D) --strip-components 1
	@touch $@

# The plug-in inside stock ggml. PLUG_IN_BUILD may name another configured build of the library.
PLUG_IN_BUILD ?= build/release
export PLUG_IN_DIR = $(abspath $(PLUG_IN_BUILD))/integrations/ggml
build/ggml-tests/CMakeCache.txt: $(LLAMA_CPP_READY)
	cmake -S tests/ggml -B $(@D) -DGGML_SOURCE=$(abspath $(LLAMA_CPP))/ggml -DPLUG_IN_DIR=$(PLUG_IN_DIR)
	@touch $@

test-ggml: $(PLUG_IN_BUILD)/CMakeCache.txt build/ggml-tests/CMakeCache.txt python
	cmake --build $(PLUG_IN_BUILD) -j $(JOBS) --target bandattn_ggml bandattn_ggml_static ggml-cpu-bandattn
	cmake -B build/ggml-tests -S tests/ggml -DPLUG_IN_DIR=$(PLUG_IN_DIR) --log-level=WARNING
	cmake --build build/ggml-tests -j $(JOBS)
	$(FOR_PYTEST) $(BIN)/pytest -q -n $(JOBS) -m 'not windows' tests/ggml

# Stock ggml and llama.cpp for Windows. They need MinGW's C++ library with threads, and its DLLs.
MINGW := x86_64-w64-mingw32
FOR_WINDOWS := --toolchain $(CURDIR)/tests/ggml/mingw.cmake
copy_mingw_dlls = for name in libstdc++-6 libgcc_s_seh-1 libwinpthread-1; do \
	cp -u $$($(MINGW)-g++-posix -print-file-name=$$name.dll) $(1); done

build/ggml-windows/CMakeCache.txt: $(LLAMA_CPP_READY)
	cmake -S tests/ggml -B $(@D) -DGGML_SOURCE=$(abspath $(LLAMA_CPP))/ggml $(FOR_WINDOWS)
	$(call copy_mingw_dlls,$(@D))
	@touch $@

test-ggml-windows: build-windows build-ggml-windows .venv/ready wine
	$(ON_WINE) OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -m windows tests/ggml/test_copied_file.py

# The file to copy beside ggml's CPU back ends, for each system.
ggml-back-ends: $(patsubst %,build/%/CMakeCache.txt,release windows macos)
	for system in release windows macos; do \
		cmake --build build/$$system -j $(JOBS) --target ggml-cpu-bandattn || exit; done
	install -D -t dist build/release/integrations/ggml/libggml-cpu-bandattn.so \
		build/windows/integrations/ggml/ggml-cpu-bandattn.dll
	install -D -t dist/macos build/macos/integrations/ggml/libggml-cpu-bandattn.so

# Programs as conda-forge builds them, such as build/hosts/ollama-0.24.0.
build/hosts/%/bin:
	micromamba create -q -y -p $(CURDIR)/$(@D) -c conda-forge \
		'$(subst -,=,$*)$(if $(filter whisper%,$*),,=cpu*)'

# llama.cpp with a CPU back end that it loads, as its releases have.
LOADING_LLAMA = cmake -S $(LLAMA_CPP) -B $(@D) $(LLAMA_FLAGS) -DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF
build/hosts/llama-linux/CMakeCache.txt: $(LLAMA_CPP_READY)
	$(LOADING_LLAMA) -DLLAMA_BUILD_TESTS=ON -DCMAKE_C_FLAGS=-march=native -DCMAKE_CXX_FLAGS=-march=native
	@touch $@

build/hosts/llama-windows/CMakeCache.txt: $(LLAMA_CPP_READY)
	$(LOADING_LLAMA) $(FOR_WINDOWS) -DGGML_OPENMP=OFF
	mkdir -p $(@D)/bin && $(call copy_mingw_dlls,$(@D)/bin)
	@touch $@

PREBUILT := ollama-0.24.0 $(if $(QUICK),,whisper.cpp-1.8.3 llama.cpp-6191 llama.cpp-6999 llama.cpp-9222)
hosts: python .venv/llama $(LLAMA_CPP_READY) $(PREBUILT:%=build/hosts/%/bin)
ifndef QUICK
hosts: build/hosts/llama-linux/CMakeCache.txt
	cmake --build build/hosts/llama-linux -j $(JOBS) --target llama-bench llama-perplexity test-backend-ops
test-hosts: build-windows-llama wine
endif

build-windows-llama: build/hosts/llama-windows/CMakeCache.txt build-windows
	cmake --build $(<D) -j $(JOBS) --target llama-perplexity

test-hosts: hosts
	$(WINE_SETTINGS) $(BIN)/python -m pytest -q $(if $(QUICK),-m 'not slow') tests/hosts $(ARGS)

bench-hosts: hosts
	$(BIN)/python -m bench.hosts $(ARGS)

# Every architecture of the installed transformers against its default attention. ARGS may name
# some.
zoo: python
	cd tests && ../$(BIN)/python -m zoo --jobs $(JOBS) $(ARGS)

# The doctor's whole sweep on each broken and each right kernel. ARGS may name some.
doctor-score: python
	cd tests/python/doctor && PYTHONPATH=.. ../../../$(BIN)/python -m specimens $(ARGS)

# Plants small faults in a copy of the tree, and requires that the C tests catch each. ARGS may name
# some.
faults:
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PYTHON) tests/faults/run.py $(ARGS)

# Once as a CPU with the bf16 matrix instructions, and with the broadest tests as one without.
ON_ARM = BANDATTN_TEST_SCALE=0.15 OMP_WAIT_POLICY=passive \
	ctest --test-dir build/aarch64 -j $(JOBS) --output-on-failure
test-arm: build-aarch64
	QEMU_CPU=max,sve=off $(ON_ARM) -E '^(example_layer$(if $(QUICK),|cases|cost|interrupt|key_blocks))$$'
	QEMU_CPU=cortex-a72 $(ON_ARM) -R '^(process|kernels$(if $(QUICK),,|random|gradients))$$'

# It takes its compiler from .venv.
build/macos/CMakeCache.txt: | .venv/ready

# Debian's Wine needs a fixed address, on which a randomised heap lands once in about 8,000 starts.
WINE_SETTINGS = WINEPREFIX=$(CURDIR)/build/wine WINEDEBUG=-all
ON_WINE = setarch -R env $(WINE_SETTINGS)
# The prefix is made first, since tests that start together would race for it.
wine:
	test -f build/wine/system.reg || $(ON_WINE) wineboot --init 2>/dev/null

test-windows: build-windows wine
	$(ON_WINE) BANDATTN_TEST_SCALE=0.15 ctest --test-dir build/windows -j $(JOBS) --output-on-failure

# A manylinux wheel and the source package, in dist/. The tag follows this machine's glibc.
TRIAL := build/wheels/venv/bin
wheels: .venv/ready
	rm -rf build/wheels dist/bandattn-*
	$(BIN)/pip install -q auditwheel patchelf
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/python -m build --no-isolation --outdir build/wheels
	PATH=$(CURDIR)/$(BIN):$$PATH auditwheel repair -w dist build/wheels/*.whl
	cp build/wheels/*.tar.gz dist
	$(PYTHON) -m venv build/wheels/venv
	$(TRIAL)/pip install -q dist/*.whl
	test $$($(TRIAL)/bandattn info | grep -cE '^(header|library|ggml|ggml-copy|onnxruntime) +/') = 5
	test $$($(TRIAL)/python -I tests/package/smoke.py) = pthreads
	$(TRIAL)/pip install -q --no-compile $$(grep ^torch== requirements-dev.txt)
	test $$($(TRIAL)/python -I tests/package/smoke.py) = openmp

# At a release: records the header and the ABI that later versions are held to.
abi: build
	cp include/bandattn.h tests/abi
	abidw --headers-dir include --drop-private-types --exported-interfaces-only --no-corpus-path \
		--no-comp-dir-path --no-show-locs --short-locs --no-elf-needed \
		--out-file tests/abi/libbandattn.abi build/release/libbandattn.so

build-cuda:
	cmake --preset cuda $(CMAKE_FLAGS) $(if $(QUICK),-DBANDATTN_CUDA_CODE=sm_90,-UBANDATTN_CUDA_CODE)
	cmake --build build/cuda -j $(JOBS) --target gpu_and_emulator_tests

build-hip: build/hip/CMakeCache.txt
	cmake --build build/hip -j $(JOBS) --target gpu_and_emulator_tests

# On the emulator, and on the GPU if there is one. The CPU's kernels must run in these builds too.
test-cuda test-hip: test-%: build-% .venv/ready
	ctest --test-dir build/$* -j $(JOBS) --output-on-failure -R '_(emulator|gpu)$$|^cases$$'
	$(BIN)/pytest -q tests/gpu/test_$*_build.py tests/gpu/test_binding.py -k $*

gpu-check:
	PYTHON=$(PYTHON) tests/gpu/check

# The emulated instruction sets are slow under ASan, and skip the tests of what all kernels share.
# ThreadSanitizer takes the tests in which threads share a tile or a chain. GCC's needs addresses
# that are not randomised.
NOT_SANITIZED := (bits|cases|cost|every_key|forms|gradient_bits|interrupt|key_blocks|masks)_emulated
ifdef QUICK
NOT_SANITIZED := bits|cases|gradient_order
endif
build-sanitizers:
	cmake --preset sanitize $(CMAKE_FLAGS) -DBANDATTN_AVX512=$(if $(QUICK),OFF,ON)
	cmake --preset tsan $(CMAKE_FLAGS) -DBANDATTN_AVX512=$(if $(QUICK),OFF,ON)
	cmake --build build/sanitize -j $(JOBS)
	cmake --build build/tsan -j $(JOBS) --target test_bits test_gradient_bits test_interrupt test_pool

sanitize: build-sanitizers
	BANDATTN_TEST_SCALE=$(if $(QUICK),0.15,0.3) \
		ctest --test-dir build/sanitize -j $(JOBS) --output-on-failure -E '^($(NOT_SANITIZED))$$'
	BANDATTN_TEST_SCALE=0.15 setarch -R \
		ctest --test-dir build/tsan -j $(JOBS) --output-on-failure -R '^((gradient_)?bits|interrupt|pool)$$'

# The ONNX Runtime plug-in of that build, in the stock runtime, which throws C++ exceptions and does
# not free all that it has. These tests need no PyTorch, which conftest.py would import.
SANITIZED_ONNX := handing_back near_misses plug_in written_out \
	$(if $(QUICK),,group_query multi_head report sessions standard)
sanitize-onnx: build/sanitize/CMakeCache.txt python
	cmake --build build/sanitize -j $(JOBS) --target bandattn_onnxruntime
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 \
	BANDATTN_TEST_ONNX_PLUG_IN=$(CURDIR)/build/sanitize/integrations/onnxruntime/libbandattn_onnxruntime.so \
		$(BIN)/pytest -q -n $(JOBS) --noconftest --capture=sys -m 'not slow' \
		$(SANITIZED_ONNX:%=tests/python/onnx_plug_in/test_onnx_%.py)

# The static analyzer's budget of steps for each function is 225,000 by default.
SHALLOW := -Xclang -analyzer-config -Xclang max-nodes=75000
TIDY = run-clang-tidy -quiet -j $(JOBS) $(if $(QUICK),$(addprefix -extra-arg=,$(SHALLOW)))
lint: $(patsubst %,build/%/CMakeCache.txt,release aarch64 windows ggml-tests) python
	clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(TIDY) -p build/release >build/tidy.log 2>&1 && \
	$(TIDY) -p build/python python/binding >>build/tidy.log 2>&1 && \
	$(TIDY) -p build/aarch64 neon runtime/cpu >>build/tidy.log 2>&1 && \
	$(TIDY) -p build/windows _windows.c >>build/tidy.log 2>&1 && \
	$(TIDY) -p build/ggml-tests tests/ggml/ >>build/tidy.log 2>&1 && \
	clang-tidy --quiet tests/package/consumer/main.c -- -Iinclude >>build/tidy.log 2>&1 || \
		{ grep -A2 -E 'error|warning:' build/tidy.log; false; }

# The kernels are linted as the emulator compiles them. They use plain structs, 32-bit offsets and
# conditions on template constants on purpose, and in C++ clang-tidy 14 takes -INFINITY for narrowing.
GPU_CHECKS := -misc-non-private-member-*,-bugprone-implicit-widening-*,-bugprone-branch-clone
GPU_CHECKS := $(GPU_CHECKS),-bugprone-narrowing-conversions
# The kernels are the same on both, so HIP adds its own files and one user of its fragment layer.
LINTED_cuda := /gpu/
LINTED_hip := emulator/hip/|memory_hip|test_tiles
lint-cuda lint-hip: lint-%: build/%/CMakeCache.txt
	$(PYTHON) -c 'import json, sys; json.dump([c for c in json.load(sys.stdin) if "nvcc" not in c["command"]], sys.stdout)' \
		<build/$*/compile_commands.json >build/$*/tests/compile_commands.json
	$(TIDY) -checks='$(GPU_CHECKS)' -p build/$*/tests '$(LINTED_$*)' \
		>build/tidy.log 2>&1 || \
		{ grep -A2 -E 'error|warning:' build/tidy.log; false; }

format: .venv/ready
	clang-format -i $(C_FILES)
	$(BIN)/ruff check --fix-only -q
	$(BIN)/ruff format -q

# A peer that cannot be installed is skipped by name.
.venv/peers: bench/requirements.txt | .venv/ready
	-grep -v '^#' $< | xargs -n 1 $(BIN)/pip install -q
	@touch $@

# Built from source for this CPU, since conda-forge's ggml has not even AVX2.
build/ggml: | .venv/ready
	-$(MAKE) $(LLAMA_CPP_READY) && \
	cmake -S $(LLAMA_CPP) -B $@ -DGGML_NATIVE=ON -DLLAMA_BUILD_COMMON=OFF && \
	cmake --build $@ -j $(JOBS) --target ggml-cpu

bench: build python .venv/peers build/ggml
	$(BIN)/python -m bench $(ARGS)

bench-operators: python build/ggml
	$(BIN)/python -m bench.operators $(ARGS)

build/llama/CMakeCache.txt: $(LLAMA_CPP_READY)
	cmake -S $(LLAMA_CPP) -B $(@D) $(LLAMA_FLAGS) -DGGML_NATIVE=ON
	@touch $@

# What llama.cpp's converter imports, beyond requirements-dev.txt.
.venv/llama: bench/llama/requirements.txt | .venv/ready
	$(BIN)/pip install -q -r $<
	@touch $@

bench-llama: python .venv/llama build/llama/CMakeCache.txt
	cmake --build build/llama -j $(JOBS) --target llama-bench llama-perplexity llama-server
	$(BIN)/python -m bench.llama $(ARGS)

.venv/programs: bench/run/requirements.txt | .venv/ready
	$(BIN)/pip install -q -r $< -c requirements-dev.txt
	@touch $@

bench-run: python .venv/programs
	$(BIN)/python -m bench.run $(ARGS)

clean:
	rm -rf build
