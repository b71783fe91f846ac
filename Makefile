PREFIX ?= /usr/local
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
BUILT := $(or $(CARGO_TARGET_DIR),target)/release
LIB := $(DESTDIR)$(PREFIX)/lib

.PHONY: all install uninstall demo test lint bench clean

all:
	@scripts/install-tools.sh build
	cargo build --release --locked

# Builds only if nothing is built yet, so that `sudo make install` needs no Rust.
$(BUILT)/gpufence $(BUILT)/libgpufence.so:
	$(MAKE) all

# Files are renamed into place: a job that starts meanwhile loads the old library or the new, never half of one.
install: | $(BUILT)/gpufence $(BUILT)/libgpufence.so
	umask 022 && mkdir -p "$(DESTDIR)$(PREFIX)/bin" "$(LIB)/gpufence/slurm"
	install -m 755 $(BUILT)/gpufence "$(DESTDIR)$(PREFIX)/bin/gpufence.new"
	mv "$(DESTDIR)$(PREFIX)/bin/gpufence.new" "$(DESTDIR)$(PREFIX)/bin/gpufence"
	install -m 644 $(BUILT)/libgpufence.so "$(LIB)/libgpufence.so.new"
	mv "$(LIB)/libgpufence.so.new" "$(LIB)/libgpufence.so"
	ln -sf ../../libgpufence.so "$(LIB)/gpufence/slurm/gres_gpu.so"

# The plugin folder stays, because Slurm refuses a PluginDir that names a missing one.
uninstall:
	rm -f "$(DESTDIR)$(PREFIX)/bin/gpufence" "$(LIB)/libgpufence.so" "$(LIB)/gpufence/slurm/gres_gpu.so"

demo bench: all
	@scripts/install-tools.sh sandbox
	cargo build --quiet --locked --package testbed --bin $@
	@$(SUDO) $(BUILT)/../debug/$@

test: all
	@scripts/install-tools.sh sandbox test
	$(MAKE) lint
	cargo test --locked

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	shellcheck .ci/run scripts/*.sh tests/testbed/scripts/*.sh

clean:
	if [ -d target/testbed ]; then $(SUDO) rm -rf target/testbed; fi
	cargo clean
