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

.PHONY: all all-cards deps run install package wheel test test-arm64 test-gpu test-threads test-agents lint tidy mypy format clean test-programs
MAKEFLAGS += --no-print-directory
# Without bytecode, every import of PyTorch and transformers takes ten seconds longer.
unexport PYTHONDONTWRITEBYTECODE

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

# Packages have a build of their own, with native code for every card. Both leave their file in $(BUILD)/dist.
all-cards:
	@$(MAKE) BUILD=$(BUILD)/all-cards CMAKE_FLAGS='-DLATENS_CUDA_ARCHITECTURES=all $(CMAKE_FLAGS)'

package: all-cards
	cpack --config $(BUILD)/all-cards/CPackConfig.cmake -B $(BUILD)/dist
	@rm -r $(BUILD)/dist/_CPack_Packages

wheel: all-cards
	@scripts/install-packages wheel
	python3 -m venv $(BUILD)/wheel-venv
	DESTDIR= $(BUILD)/wheel-venv/bin/pip wheel --no-deps --wheel-dir $(BUILD)/dist \
		--config-settings cmake.define.LATENS_FINISHED_BUILD='$(abspath $(BUILD))/all-cards' .

$(VENV)/installed: tests/requirements.txt tests/requirements-formats.txt
	@scripts/install-packages test
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --no-compile --requirement $<
	$(VENV)/bin/pip install --quiet --no-compile --no-deps --upgrade --target $(VENV)/formats \
		--python-version 3.11 --platform manylinux2014_x86_64 --requirement tests/requirements-formats.txt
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
	LATENS_PORTABLE_CUDA=1 $(PYTEST) --device cuda -m device

# The engine, the pool and the server under load and ThreadSanitizer, which needs a fixed address layout.
test-threads: $(VENV)/installed
	@$(MAKE) BUILD=$(BUILD)/threads CMAKE_FLAGS='$(CMAKE_FLAGS) -DLATENS_CUDA=OFF -DLATENS_SANITIZE=thread'
	setarch --addr-no-randomize $(VENV)/bin/pytest -q --build-dir $(BUILD)/threads --exhaustive \
		tests/python/test_server_load.py -k every_thread

# Claude Code and Codex against a scripted model, with no network but loopback. It needs a --data-dir.
test-agents: all $(VENV)/installed
	$(VENV)/bin/pip install --quiet --no-deps --upgrade --target $(BUILD)/agents \
		claude-agent-sdk==0.2.205 openai-codex-cli-bin==0.173.0
	PYTHONPATH=$(BUILD)/agents unshare --map-root-user --net sh -c 'ip link set lo up && "$$@"' - \
		$(VENV)/bin/pytest -q --build-dir $(BUILD) $(PYTEST_FLAGS) tests/python/test_real_agents.py

lint: test-programs $(VENV)/installed
	@scripts/install-packages lint
	@clang-format-14 --dry-run --Werror $(SOURCES)
	@! git grep -nE '^(<{7}|>{7}) '
	scripts/check-structure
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
