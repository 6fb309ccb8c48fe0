# Needs Rust, Python 3.11 or later, and make. Everything else goes into .venv and target.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
PYTEST := $(BIN)/python -m pytest --durations=10
# Every file, since the crates embed pages and policies. The folders, to notice a removal.
SOURCES := Cargo.toml Cargo.lock pyproject.toml \
	$(shell find crates python -name __pycache__ -prune -o -print)
# Each folder of tests/ has a target: tests/ray has `make test-ray`.
AREAS := $(sort $(patsubst tests/%/,test-%,$(dir $(wildcard tests/*/test_*.py))))
# The tests' build of the package. `dev` shares its work with `cargo test`.
PROFILE ?= dev
TESTED := .venv/installed-$(PROFILE)

.PHONY: demo test test-others test-rust test-model $(AREAS) soak soak-guards ray-soak ray-soak-guards fuzz packages \
	lint lint-rust lint-python lint-imports lint-workflows bench gpu kubernetes \
	wheel wheels sdist static dist test-aarch64 install clean
.NOTPARALLEL:

# `make test` tries the same cases each time. A plain `cargo test` draws new ones.
export PROPTEST_RNG_SEED ?= 0
# Packages are compiled as far as they are imported. Without that, Ray takes four times as long.
unexport PYTHONDONTWRITEBYTECODE

demo: install
	$(BIN)/python examples/demo.py

# Runs two commands at once, and fails if either does.
both = $(1) & $(2); second=$$?; wait $$! && exit $$second

# The store's tests mostly wait, so the compiler gets the time that they leave.
test: .venv/tools
	+$(call both,$(MAKE) .venv/test,$(MAKE) $(TESTED))
	+$(call both,nice -n 19 $(MAKE) test-rust CARGO_TEST_FLAGS=--no-run,$(MAKE) test-store)
	$(MAKE) test-command test-rust

test-others: $(filter-out test-store test-command test-ray,$(AREAS))

test-rust:
	cargo test --locked $(CARGO_TEST_FLAGS)

# loom replaces the table's atomics, so it gets a build of its own.
test-model:
	RUSTFLAGS="--cfg loom" cargo test --locked -p ebbtide --lib --target-dir target/loom \
		$(CARGO_TEST_FLAGS) table::model

# The sanitizers would need nightly Rust, and these parsers have no unsafe code for them to watch.
TARGETS ?= $(notdir $(wildcard fuzz/seeds/*))
SECONDS ?= 90
fuzz: .venv/bin/cargo-fuzz
	for target in $(TARGETS); do \
		mkdir -p fuzz/corpus/$$target; \
		$< run --dev --sanitizer none $$target $(or $(INPUT),fuzz/corpus/$$target fuzz/seeds/$$target) -- \
			-max_total_time=$(SECONDS) -max_len=1024 -timeout=20 -print_final_stats=1 \
			$$(find fuzz -maxdepth 1 -name $$target.dict -printf -dict=%p) || exit; \
	done

.venv/bin/cargo-fuzz: | .venv/tools
	cargo install --quiet --locked --debug --root .venv cargo-fuzz@0.13.2

# These judge deadlines and the machine's memory, so no other test runs beside them.
ALONE := tests/store/promises tests/command/memory
JOBS ?= 2

$(AREAS): test-%: $(TESTED) .venv/test
	$(if $(filter tests/$*/%,$(ALONE)),$(PYTEST) $(filter tests/$*/%,$(ALONE)))
	$(PYTEST) -n $(JOBS) --dist loadfile $(addprefix --ignore=,$(ALONE)) tests/$*

$(filter-out test-store test-command,$(AREAS)): .venv/dev
test-loaders: .venv/oldest/installed
test-k8s: .venv/pathways/installed
test-compat: wheel sdist .venv/free-threaded
test-shm: .venv/glibc-2.28 .venv/glibc-2.39 .venv/go
test-ray: .venv/old-ray/installed .venv/middle-ray/installed
# Several clusters at once would miss Ray's own deadlines.
test-ray: JOBS = 0

# For instance: make soak ARGS="--seed 7 --kills 500 --objects 500000", or make soak-guards ONLY=Reaping
soak: install .venv/dev
	PYTHONPATH=tests $(BIN)/python -m soak $(ARGS)

.PHONY: soak-outages
soak-outages: install .venv/dev
	PYTHONPATH=tests scripts/boxed --shm 64m $(BIN)/python -m soak.outages $(ARGS)

soak-guards: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m soak.teeth $(ONLY)

# For instance: make ray-soak ARGS="--seed 7 --rounds 60"
RAY_SOAK = $(BIN)/python tests/ray/programs/store_soak.py $(or $(ARGS),--rounds 120)
RAY_BOX = RAY_TMPDIR=$$(mktemp -d) scripts/boxed
ray-soak: install .venv/dev
	$(RAY_BOX) $(BIN)/ebbtide run --ray --retain 0 -- $(RAY_SOAK)

# The same must fail if no margin is left around the objects, and not for want of a Ray.
ray-soak-guards: .venv/dev
	cargo rustc --locked -p ebbtide-preload --profile preload --crate-type cdylib \
		--features without-ray-margin -- --cfg preloaded -C link-arg=-nostartfiles -l c
	! $(RAY_BOX) env EBBTIDE_RAY=0 LD_PRELOAD=$(abspath target/preload/libebbtide_preload.so) $(RAY_SOAK) \
		> target/ray-soak-guards.log
	grep -qx started target/ray-soak-guards.log

# Rewrites the list that tests/compat/test_surface.py holds the public names to.
.PHONY: surface
surface: $(TESTED) .venv/dev
	PYTHONPATH=tests scripts/boxed $(BIN)/python tests/compat/surface.py > .venv/surface.txt
	mv .venv/surface.txt tests/compat/surface.txt

packages: .venv/dev .venv/oldest/installed .venv/old-ray/installed .venv/middle-ray/installed .venv/pathways/installed

lint: lint-rust lint-python lint-imports

lint-rust: .venv/tools
	cargo fmt --all --check
	rustfmt --check --edition 2024 benches/rust/*.rs fuzz/targets/*.rs
	PYO3_PYTHON=$(abspath $(BIN)/python) cargo clippy --locked --workspace --all-targets -- -D warnings

lint-python: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

lint-imports: .venv/dev
	$(BIN)/python scripts/circles

lint-workflows: .venv/actionlint
	PATH=$(abspath $<)/bin:$$PATH actionlint

bench: install static .venv/dev .venv/peers
	cargo build --locked --release --manifest-path benches/rust/Cargo.toml --target-dir target/benches
	$(BIN)/python benches/run.py $(ONLY)

# The promises that rest on the kernel, on Debian's and with cgroup v2. Needs qemu, and takes minutes.
KERNEL ?= $(shell apt-cache depends linux-image-amd64 | awk '/Depends/ { print $$2; exit }')
.PHONY: kernels
kernels: install .venv/dev
	scripts/in-vm $(KERNEL) $(BIN)/python -m pytest -p no:cacheprovider -v tests/compat/in_a_vm.py \
		$(wildcard tests/store/promises/test_p[135]_*.py) \
		tests/command/memory/test_doctor.py tests/command/memory/test_explain.py \
		-k 'not (each_kind_of_segment or static_binary or without_root)'

# Needs an NVIDIA GPU, so it is no part of `test` or `bench`.
gpu: install .venv/dev
	$(BIN)/python -m pytest tests/loaders/gpu/on_a_gpu.py
	$(BIN)/python benches/gpu.py

# Zig links against glibc 2.28, whichever this machine has. One wheel serves every Python with a GIL.
MACHINE := $(shell uname -m)
unwinder = .venv/unwinder-$(1).so
portable = --release --zig --compatibility manylinux_2_28 --target $(1)-unknown-linux-gnu \
	-- -C link-arg=$(abspath $(call unwinder,$(1)))
MATURIN := PATH=$(abspath $(BIN)):$$PATH maturin
ARCHS ?= x86_64 aarch64
PYTHONS ?= python3.11 python3.14t
# rustup's toolchain if it has the standard library for the processor, and otherwise conda-forge's.
has_target = $(wildcard $(shell rustc --print target-libdir --target $(1)-unknown-linux-gnu))
toolchain = $(if $(call has_target,$(1)),,.venv/rust-$(1))
with_toolchain = $(if $(call has_target,$(1)),,PATH=$(abspath .venv/rust-$(1))/bin:$$PATH \
	CARGO_TARGET_DIR=$(abspath target/rust-$(1)); export CARGO_TARGET_DIR;)

dist:
	rm -rf dist
	$(MAKE) wheels sdist static
	for wheel in dist/*.whl; do $(BIN)/auditwheel show $$wheel || exit; done

# For this machine, and a Python with a GIL.
wheel: $(call unwinder,$(MACHINE))
	rm -f dist/*-abi3-*_$(MACHINE).whl
	$(MATURIN) build --locked --interpreter $(BIN)/python --out dist $(call portable,$(MACHINE))

wheels: $(addprefix wheels-,$(ARCHS))

$(addprefix wheels-,$(ARCHS)): wheels-%: $(call unwinder,%)
	$(MAKE) .venv/tools $(call toolchain,$*)
	$(call with_toolchain,$*) for python in $(PYTHONS); do \
		$(MATURIN) build --locked --interpreter $$python --out dist $(call portable,$*) || exit; \
	done

sdist: .venv/tools
	rm -f dist/*.tar.gz
	$(MATURIN) sdist --out dist

# The core's tests for aarch64, on any machine. Needs Debian's qemu-user and gcc-aarch64-linux-gnu,
# with libc6-dev-arm64-cross.
test-aarch64: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER = aarch64-linux-gnu-gcc
test-aarch64: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER = qemu-aarch64 -L /usr/aarch64-linux-gnu
test-aarch64:
	$(MAKE) .venv/tools $(call toolchain,aarch64)
	$(call with_toolchain,aarch64) cargo test --locked --target aarch64-unknown-linux-gnu -p ebbtide --lib

# The command as one file that needs no Python and no C library. Only the last step differs from
# an ordinary build, so it works with the GNU target. It needs libc.a.
STATIC_PROFILE ?= release
STATIC ?= dist/ebbtide
static:
	cargo rustc --locked --profile $(STATIC_PROFILE) -p ebbtide-cli --bin ebbtide -- \
		-C target-feature=+crt-static -C strip=symbols
	install -D $(or $(CARGO_TARGET_DIR),target)/$(STATIC_PROFILE:dev=debug)/ebbtide $(STATIC)

# The wheel rather than an editable install, so that tests see what users get.
install: .venv/installed-release

BUILD_release := $(call portable,$(MACHINE))
BUILD_dev := --profile dev
.venv/installed-release: $(call unwinder,$(MACHINE))
.venv/installed-release .venv/installed-dev: .venv/installed-%: $(SOURCES) .venv/tools
	rm -rf .venv/installed-* .venv/wheel
	$(MATURIN) build --locked --interpreter $(BIN)/python --out .venv/wheel $(BUILD_$*)
	$(INSTALL) --reinstall --no-deps .venv/wheel/*.whl
	touch $@

.venv/tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'maturin>=1.9,<2' numpy uv
	touch $@

.venv/zig: .venv/tools
	$(INSTALL) ziglang==0.17.1 auditwheel
	touch $@

$(call unwinder,%): packaging/libgcc_s.c .venv/zig
	$(BIN)/python -m ziglang cc -target $*-linux-gnu.2.28 -shared -nostdlib -Wl,-soname,libgcc_s.so.1 -o $@ $<

.venv/test: requirements-test.txt .venv/tools
	$(INSTALL) -r $<
	touch $@

.venv/dev: requirements-dev.txt .venv/test
	$(INSTALL) -r $<
	touch $@

.venv/oldest/installed: tests/loaders/requirements-oldest.txt .venv/tools
	rm -rf $(@D)
	$(INSTALL) --target $(@D) -r $<
	touch $@

# For `run --ray` and `ray trim`. It shares the current Ray's dependencies, and has no wheel after Python 3.11.
# It needs `pkg_resources`, which setuptools has since dropped.
.venv/old-ray/installed: | .venv/tools
	mkdir -p $(@D)
	-$(INSTALL) --no-deps --target $(@D) ray==2.9.3 setuptools==69.5.1
	touch $@

.venv/middle-ray/installed: | .venv/tools
	mkdir -p $(@D)
	-$(INSTALL) --no-deps --target $(@D) ray==2.47.1
	touch $@

# Apart, because it brings JAX, which Grain would then load in every test.
.venv/pathways/installed: | .venv/tools
	$(INSTALL) --target $(@D) 'pathwaysutils[gke]==0.1.14'
	touch $@

# Plasma and Vineyard need other versions of NumPy and Arrow, so they lie apart. stocaching would
# downgrade NumPy, but runs on ours.
.venv/peers: benches/requirements.txt .venv/tools
	$(INSTALL) -r $<
	$(INSTALL) --no-deps stocaching==0.2.1
	$(INSTALL) --target .venv/plasma pyarrow==11.0.0 'numpy<2'
	$(INSTALL) --target .venv/vineyard vineyard==0.24.2 setuptools==69.5.1
	touch $@

# An API server, etcd, Helm and Prometheus. The tests skip what needs them if they are not there.
kubernetes: .venv/kubernetes/bin/helm

.venv/kubernetes/bin/helm: | .venv/tools
	micromamba create --quiet --yes --prefix $(abspath .venv/kubernetes) \
		--override-channels --channel conda-forge kubernetes-server=1.34 etcd kubernetes-helm=4 prometheus

# Other C libraries for tests/shm, which skips what needs them if they are not there.
.venv/glibc-%: | .venv/tools
	-$(CONDA) sysroot_linux-64=$* libgcc

.venv/go: | .venv/tools
	-$(CONDA) go-nocgo

CONDA = micromamba create --quiet --yes --prefix $(abspath $@) --override-channels --channel conda-forge

# For tests/compat, which skips what needs it if it is not there.
.venv/free-threaded: | .venv/tools
	-$(CONDA) python-freethreading=3.14

.venv/actionlint: | .venv/tools
	$(CONDA) actionlint shellcheck

.venv/rust-%: | .venv/tools
	$(CONDA) rust=1.94 rust-std-$*-unknown-linux-gnu=1.94

clean:
	rm -rf .venv dist target
