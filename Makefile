# A short front for CMake. Each target first installs the Debian or Ubuntu packages that it lacks.

BUILD ?= build
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
PYTEST_FLAGS ?=
ARM64_FLAGS ?= -DCMAKE_C_FLAGS=-O2 -DLATENS_SHARDS=1
PREFIX ?= /usr/local
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in two sentences what a cache is.

VENV := .venv
SOURCES = $(shell find include src tests bench examples -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
PYTEST = $(VENV)/bin/pytest -q tests/python --build-dir $(BUILD) --numprocesses $(JOBS) --dist worksteal $(PYTEST_FLAGS)
CTEST = ctest --parallel $(JOBS) --output-on-failure --output-junit results.xml --test-dir

.PHONY: all deps run install package wheel test test-arm64 test-gpu lint tidy mypy format clean test-programs
MAKEFLAGS += --no-print-directory

all: deps
	@cmake -B $(BUILD) -G Ninja --log-level WARNING $(CMAKE_FLAGS)
	cmake --build $(BUILD) --parallel $(JOBS) --target latens_installed

deps:
	@scripts/install-packages build

run: all
	$(BUILD)/latens run '$(MODEL)' '$(PROMPT)'

install: all
	cmake --install $(BUILD) --strip --prefix '$(PREFIX)'
	@if [ -z '$(DESTDIR)' ] && [ "$$(id -u)" = 0 ]; then ldconfig; fi

# Both leave their file in $(BUILD)/dist.
package: all
	cpack --config $(BUILD)/CPackConfig.cmake -B $(BUILD)/dist
	@rm -r $(BUILD)/dist/_CPack_Packages

wheel: all
	@scripts/install-packages wheel
	python3 -m venv $(BUILD)/wheel-venv
	DESTDIR= $(BUILD)/wheel-venv/bin/pip wheel --no-deps --wheel-dir $(BUILD)/dist \
		--config-settings cmake.define.LATENS_FINISHED_BUILD='$(abspath $(BUILD))' .

$(VENV)/installed: tests/requirements.txt
	@scripts/install-packages test
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --no-compile --requirement $<
	@touch $@

test-programs:
	@scripts/install-packages test
	@cmake -B $(BUILD) -G Ninja --log-level WARNING -DLATENS_TESTS=ON $(CMAKE_FLAGS)
	cmake --build $(BUILD) --parallel $(JOBS)

# Everything that needs no GPU. The C tests run twice: as built, and under AddressSanitizer and UBSan.
test:
	@scripts/install-packages test
	@$(MAKE) --jobs 2 test-programs $(VENV)/installed
	@$(MAKE) test-programs BUILD=$(BUILD)/sanitized \
		CMAKE_FLAGS='$(CMAKE_FLAGS) -DLATENS_CUDA=OFF -DLATENS_SANITIZE=address,undefined'
	$(CTEST) $(BUILD) --label-exclude gpu
	$(CTEST) $(BUILD)/sanitized --label-exclude gpu
	$(PYTEST) --junitxml $(BUILD)/pytest.xml
	@[ "$$(uname -m)" != x86_64 ] || $(MAKE) test-arm64 ARM64_FLAGS='-DCMAKE_C_FLAGS=-O0 -DLATENS_SHARDS=83'

# The small kernel cases for ARM64, under qemu-user. `make test` runs a few of them, from a quicker build.
test-arm64:
	@scripts/install-packages arm64
	@cmake -S tests/arm64 -B $(BUILD)/arm64 -G Ninja --log-level WARNING $(CMAKE_FLAGS) $(ARM64_FLAGS)
	cmake --build $(BUILD)/arm64 --parallel $(JOBS)
	$(CTEST) $(BUILD)/arm64

# The kernels and the parity cases on the GPU. Without one they are reported as skipped.
test-gpu: test-programs $(VENV)/installed
	$(CTEST) $(BUILD) --label-regex gpu
	$(PYTEST) --device cuda -m device

lint: test-programs $(VENV)/installed
	@scripts/install-packages lint
	@clang-format-14 --dry-run --Werror $(SOURCES)
	@! git grep -nE '^(<{7}|>{7}) '
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	@$(MAKE) --jobs 2 --output-sync tidy mypy

tidy:
	scripts/tidy $(BUILD) $(JOBS)

mypy:
	$(VENV)/bin/mypy

format: $(VENV)/installed
	@scripts/install-packages lint
	@clang-format-14 -i $(SOURCES)
	$(VENV)/bin/ruff format

clean:
	rm -rf $(BUILD)
