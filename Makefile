PREFIX ?= /usr/local
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
BUILT := $(or $(CARGO_TARGET_DIR),target)/release
TOP := $(DESTDIR)$(PREFIX)
LIB := $(TOP)/lib
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
LINTERS := target/linters/bin

.PHONY: all install uninstall demo test test-pbs lint bench clean

all:
	@scripts/install-tools.sh build
	cargo build --release --locked

# Builds only if nothing is built yet, so that `sudo make install` needs no Rust.
$(BUILT)/gpufence $(BUILT)/libgpufence.so:
	$(MAKE) all

# Files are renamed into place: a job that starts meanwhile loads the old library or the new, never half of one.
install: | $(BUILT)/gpufence $(BUILT)/libgpufence.so
	umask 022 && mkdir -p "$(TOP)/bin" "$(TOP)/include" "$(TOP)/share/gpufence" "$(LIB)/gpufence/slurm" "$(LIB)/pkgconfig"
	install -m 755 $(BUILT)/gpufence "$(TOP)/bin/gpufence.new"
	mv "$(TOP)/bin/gpufence.new" "$(TOP)/bin/gpufence"
	install -m 644 $(BUILT)/libgpufence.so "$(LIB)/libgpufence.so.new"
	mv "$(LIB)/libgpufence.so.new" "$(LIB)/libgpufence.so"
	ln -sf ../../libgpufence.so "$(LIB)/gpufence/slurm/gres_gpu.so"
	install -m 644 c_headers/gpufence.h "$(TOP)/include"
	umask 022 && sed 's|@PREFIX@|$(PREFIX)|; s|@VERSION@|$(VERSION)|' packaging/gpufence.pc.in >"$(LIB)/pkgconfig/gpufence.pc"
	umask 022 && sed '/^LIBRARY =/s|/usr/local|$(PREFIX)|' packaging/pbs_hook.py >"$(TOP)/share/gpufence/pbs_hook.py"

# The plugin folder stays, because Slurm refuses a PluginDir that names a missing one.
uninstall:
	rm -f "$(TOP)/bin/gpufence" "$(LIB)/libgpufence.so" "$(LIB)/gpufence/slurm/gres_gpu.so"
	rm -f "$(TOP)/include/gpufence.h" "$(LIB)/pkgconfig/gpufence.pc" "$(TOP)/share/gpufence/pbs_hook.py"

demo bench: all
	@scripts/install-tools.sh sandbox
	cargo build --quiet --locked --package testbed --bin $@
	@$(SUDO) $(BUILT)/../debug/$@ $(PARTS)

test: all
	@scripts/install-tools.sh sandbox test
	$(MAKE) lint
	cargo test --locked

test-pbs: all
	@scripts/install-tools.sh sandbox test
	cargo test --locked --test system -- pbs::

$(LINTERS)/ruff: scripts/linters.txt
	python3 -m venv target/linters
	$(LINTERS)/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

lint: $(LINTERS)/ruff
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	shellcheck .ci/run scripts/*.sh tests/testbed/scripts/*.sh
	$(LINTERS)/ruff format --check
	$(LINTERS)/ruff check
	$(LINTERS)/mypy

clean:
	if [ -d target/testbed ]; then $(SUDO) rm -rf target/testbed; fi
	cargo clean
