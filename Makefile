PYTHON ?= python3
BIN := .venv/bin
export PYO3_PYTHON := $(abspath $(BIN)/python)
export VIRTUAL_ENV := $(abspath .venv)
# Tests start hundreds of Pythons, and each would compile PyTorch's source again.
unexport PYTHONDONTWRITEBYTECODE
# uv does not read pip's settings.
ifdef PIP_FIND_LINKS
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
endif

.PHONY: extension install demo test test-all test-lowest soak simulate lint format bench sweep proto
.PHONY: docs lint-python lint-rust gpu-bundle verify-gpu test-gpu bench-gpu

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/runtime: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --requirements pyproject.toml --group build
	touch $@

.venv/dependencies: .venv/runtime Makefile
	$(BIN)/uv pip install --requirements pyproject.toml --group dev
	@# It pins an old huggingface_hub, which it never imports.
	$(BIN)/uv pip install --no-deps lorax-client==0.6.3
	@# The tests run one of its trainers, which needs few of its dependencies.
	$(BIN)/uv pip install --no-deps trl==1.20.0
	@# That of the oldest PyTorch. It refuses some kernels that a newer one compiles.
	$(BIN)/uv pip install --no-deps --target .venv/oldest-triton triton==3.6.0
	touch $@

extension: .venv/runtime
	MAKEFLAGS= PATH="$(abspath $(BIN)):$$PATH" maturin develop --release --locked --uv --group build

install: .venv/dependencies extension

# Training takes what the build leaves of the cores.
demo: .venv/runtime
	$(MAKE) --no-print-directory --jobs 2 extension demo-adapters/json/adapter_config.json
	$(BIN)/python examples/demo.py

demo-adapters/json/adapter_config.json: | .venv/runtime
	OMP_NUM_THREADS=1 $(BIN)/python examples/demo_adapters.py

# Optimising these crates would take far longer than their tests do. Only the simulations need some.
ROUTER_CRATES := engine launcher registry router text types
QUICK := $(ROUTER_CRATES:%=--config profile.release.package.lorabay-%.opt-level=0) \
	--config profile.release.package.lorabay-scheduler.opt-level=1
# One more than the cores of a small machine, since the tests of replicas mostly wait.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile
test: install
	cargo test --release --locked --workspace --exclude lorabay-native $(QUICK)
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow and not real_model"

test-all: test
	$(PYTEST) --no-loadscope-reorder -m "slow or real_model"

# Each dependency at its lower bound, in front of those in .venv. The install fails if they conflict.
LOWEST := $(abspath .venv/lowest)
$(LOWEST)/installed: pyproject.toml | $(BIN)/uv
	rm -rf $(LOWEST)
	sed -nE 's/^ +"([a-z0-9_-]+)>=([^,"]+).*/\1==\2/p' pyproject.toml > .venv/lowest.txt
	$(BIN)/uv pip install --quiet --target $(LOWEST) --requirements pyproject.toml --extra orbax \
		--resolution lowest-direct --constraints .venv/lowest.txt
	touch $@

# These reach each dependency. Some other tests use tools that need newer versions.
LOWEST_TESTS := $(addprefix server/tests/, \
		test_adapter_keys.py test_generation_config.py test_model_sources.py \
		test_tokenizer_classes.py test_tokenizer_files.py::test_a_model_with_only_a_sentencepiece_file \
		backends/test_families.py::test_a_family_matches_peft_past_its_window \
		backends/test_quantized.py::test_online_nf4_equals_bitsandbytes \
		backends/test_multimodal.py backends/test_transformers.py::test_a_type_matches_peft) \
	$(addprefix integration-tests/, \
		test_batch.py::test_chat_lines_go_to_the_chat_route \
		test_management.py::test_the_commands_manage_a_server \
		test_python_api.py::test_a_live_model_is_pushed_and_each_prompt_gets_its_adapter \
		test_sources.py::test_a_hub_download_is_retried \
		test_sources.py::test_an_orbax_checkpoint_is_fetched_whole_from_s3)
test-lowest: install $(LOWEST)/installed
	@# The newer huggingface_hub announces a plugin that the older one lacks.
	PYTHONPATH=$(LOWEST) $(PYTEST) -p no:huggingface_hub $(or $(ARGS),$(LOWEST_TESTS))

gpu-bundle: install
	PATH="$(abspath $(BIN)):$$PATH" PYTHONPATH=integration-tests \
		$(BIN)/python -m benchmarks.gpu.make_bundle $(ARGS)

# These install and build nothing. Without a .venv, they use $(PYTHON), and any bundle's packages.
BUNDLE ?= $(dir $(firstword $(wildcard manifest.json gpu-bundle/manifest.json)))
VERIFY := $(if $(wildcard $(BIN)/python),$(BIN)/python -m benchmarks.gpu,\
	$(PYTHON) -m benchmarks.gpu $(BUNDLE:%=--bundle %))
verify-gpu:
	$(VERIFY) $(if $(STAGE),--stages $(STAGE)) $(ARGS)

test-gpu:
	$(VERIFY) --stages 1 $(ARGS)

bench-gpu:
	$(VERIFY) --stages 2 3 $(ARGS)

SOAK_SECONDS ?= 1200
soak: install
	SOAK_SECONDS=$(SOAK_SECONDS) $(BIN)/pytest --capture=no integration-tests/test_soak.py

simulate: .venv/dependencies
	cargo test --release --locked --workspace --exclude lorabay-native --lib \
		a_million_schedules -- --ignored --nocapture

# mypy and most of clippy each use one core.
lint: .venv/dependencies
	$(MAKE) --no-print-directory --jobs 2 --output-sync lint-python lint-rust

lint-python: .venv/dependencies
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=server $(BIN)/lint-imports

lint-rust: .venv/dependencies
	MAKEFLAGS= cargo fmt --check
	MAKEFLAGS= cargo clippy --release --locked --workspace --all-targets -- --deny warnings

# With REPOSITORY_URL, the site links to source files there.
docs: .venv/dependencies
	$(BIN)/mkdocs build

format: .venv/dependencies
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	cargo fmt

bench: install
	HF_HUB_DISABLE_PROGRESS_BARS=1 PYTHONPATH=integration-tests $(BIN)/python -m benchmarks $(ARGS)

# An old generator, because protobuf refuses stubs that are newer than itself.
proto: $(BIN)/uv
	$(BIN)/uv run --no-project --isolated --with grpcio-tools==1.71.0 --with setuptools \
		python -m grpc_tools.protoc --proto_path proto shard.proto \
		--python_out server/lorabay/proto --pyi_out server/lorabay/proto

sweep: install
	HF_HUB_OFFLINE=1 PYTHONPATH=integration-tests $(BIN)/python -m harness.architectures $(ARGS)
