PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slow bench bench-peers soak fuzz setup generate

run: setup ## Serve ./config.json
	@exec $(BIN)/towline serve

test: NEEDS := test
test: setup node_modules ## Lint, check types and imports, and run the tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	node_modules/.bin/eslint --max-warnings 0
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 4 --dist loadfile

test-slow: NEEDS := test slow
test-slow: setup ## What doesn't fit in CI's time: QEMU, Kubernetes, frameworks, floods
	$(BIN)/pytest -q -m slow

bench: NEEDS := test
bench: setup ## Measure against the targets; AREAS="shell code" picks some
	$(BIN)/python -m tests.benchmarks $(AREAS)

bench-peers: NEEDS := test
bench-peers: setup ## Install the peers outside the repository, and measure them beside Towline
	$(BIN)/python -m tests.benchmarks.peers

soak: NEEDS := test
soak: setup ## Ten minutes of mixed use and abuse, after which nothing may have leaked
	$(BIN)/python -m tests.benchmarks.soak

fuzz: NEEDS := test
fuzz: setup ## A minute each on the listener, the frame and patch parsers, and the stream from a box
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.benchmarks.fuzz http
	$(BIN)/python -m tests.benchmarks.fuzz frames
	$(BIN)/python -m tests.benchmarks.fuzz patch
	$(BIN)/python -m tests.benchmarks.fuzz supervisor

generate: NEEDS := test
generate: setup ## Rewrite docs/tools.md and schemas/openrpc.json from the tools' signatures
	$(BIN)/python -m scripts.generate

node_modules: package-lock.json | setup
	npm ci --ignore-scripts --no-audit --no-fund
	@touch $@

setup: ## Install what is missing
	@scripts/install-system-packages run $(NEEDS)
	@scripts/make-venv $(PYTHON) $(if $(NEEDS),dev)
