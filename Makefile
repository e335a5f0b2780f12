# Each target installs what it needs. Builds and tools are kept outside the checkout.
SHELL := /bin/bash
export MILLRACE_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/millrace
export CARGO_TARGET_DIR ?= $(MILLRACE_CACHE)/target
export PATH := $(PATH):/usr/sbin:/sbin:$(HOME)/.cargo/bin:$(MILLRACE_CACHE)/bin
IMAGE ?= localhost/millrace:0.1.0
DIST ?= dist
PREFIX ?= /usr/local
SUITES := unit arm64 mount rdma old-kernel selinux kubernetes

.PHONY: build install image dist crds docs demo demo-down chaos bench bench-limits bench-native bench-model bench-scale bench-operator bench-clones bench-tier bench-teams bench-datasets lint test test-long test-ipv6 test-upgrade test-disaster test-install $(addprefix test-,$(SUITES) libraries arm64-long)
.NOTPARALLEL:

build:
	scripts/install.sh build
	cargo build --release --locked --package millrace

install: build
	install -D $(CARGO_TARGET_DIR)/release/millrace $(PREFIX)/bin/millrace
	ln -sf millrace $(PREFIX)/bin/kubectl-millrace
	install scripts/kubectl_complete-millrace $(PREFIX)/bin

image: build
	scripts/install.sh image
	image/build.sh $(IMAGE) $(MILLRACE_CACHE)/image.tar $(CARGO_TARGET_DIR)/release/millrace

dist: build
	scripts/install.sh image client arm64
	scripts/cross.sh cargo build --release --locked --package millrace
	scripts/dist.sh $(IMAGE) $(DIST)

crds:
	scripts/install.sh build
	cargo build --workspace --all-targets
	yaml=$$($(CARGO_TARGET_DIR)/debug/millrace crds) && echo "$$yaml" >charts/millrace/crds/millrace.yaml

# Writes docs/reference.
docs: crds
	WRITE_DOCS=1 ONLY=the_references e2e/test.sh unit

demo:
	e2e/demo.sh

demo-down:
	CLUSTER_DIR=$(MILLRACE_CACHE)/demo e2e/flow.sh down

chaos:
	e2e/test.sh chaos

bench: build
	e2e/benchmarks/run.sh

bench-limits: build
	e2e/benchmarks/limits.sh

bench-native: build
	e2e/benchmarks/native.sh

# Its clock is simulated, so the tests' build will do.
bench-model:
	scripts/install.sh build
	cargo build --workspace --all-targets --locked
	$(CARGO_TARGET_DIR)/debug/examples/fabric

bench-scale: build
	scripts/install.sh unit
	cargo build --release --locked --package millrace --package millrace-simulation --bins --example scale --example large_pools
	e2e/benchmarks/scale.sh

bench-operator: build
	e2e/benchmarks/operator.sh

bench-clones: build
	e2e/benchmarks/clones.sh

bench-tier: build
	e2e/benchmarks/tier.sh

bench-teams: build
	scripts/install.sh mount
	e2e/benchmarks/teams.sh

bench-datasets: build
	scripts/install.sh bench
	e2e/benchmarks/datasets.sh

lint:
	scripts/install.sh build lint
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	shellcheck --external-sources --check-sourced .ci/run scripts/kubectl_complete-millrace $(wildcard scripts/*.sh image/*.sh e2e/*.sh e2e/programs/*.sh e2e/testbed/*.sh e2e/benchmarks/*.sh)
	ruff check --no-cache . && ruff format --no-cache --check .
	mypy --strict --cache-dir=/dev/null --ignore-missing-imports e2e/benchmarks e2e/testbed examples python/millrace
	helm lint --strict charts/millrace
	helm lint --strict charts/millrace --set sidecars.enabled=true,sidecars.snapshots=true,monitoring.enabled=true,networkPolicy.enabled=true
	promtool test rules e2e/alerts.yaml
	cargo deny --locked check --hide-inclusion-graph licenses sources
	actionlint .github/workflows/*.yaml

test: lint
	e2e/test.sh $(SUITES)

# Two suites, with their tests that are too long for CI.
test-long:
	scripts/install.sh proxy
	e2e/test.sh old-kernel-long kubernetes-long

test-ipv6:
	scripts/install.sh build image cluster
	cargo build --workspace --all-targets --locked
	image/build.sh localhost/millrace:0.1.0 $(MILLRACE_CACHE)/test-image.tar $(CARGO_TARGET_DIR)/debug/millrace
	e2e/families.sh $(MILLRACE_CACHE)/test-image.tar 6 "6 4"

test-upgrade:
	e2e/upgrade.sh

test-disaster:
	scripts/install.sh build image cluster
	cargo build --workspace --all-targets --locked
	image/build.sh localhost/millrace:0.1.0 $(MILLRACE_CACHE)/test-image.tar $(CARGO_TARGET_DIR)/debug/millrace
	e2e/disaster.sh $(MILLRACE_CACHE)/test-image.tar

# Builds the last commit as a user with no checkout would.
test-install:
	scripts/install.sh build
	cargo install --locked --force --root $(MILLRACE_CACHE)/installed --git file://$(CURDIR) millrace
	$(MILLRACE_CACHE)/installed/bin/millrace --version

# ONLY=word runs just the tests whose names have that word.
$(addprefix test-,$(SUITES) libraries arm64-long): test-%:
	e2e/test.sh $*
