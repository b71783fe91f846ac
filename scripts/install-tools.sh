#!/bin/bash
# Usage: install-tools.sh build|bindings|fuzz|python|packages|sandbox|test...
# On Debian, installs what is missing for those purposes. Elsewhere it only names it.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
packages=()

need() {
	local check=$1
	shift
	bash -c "$check" &>/dev/null || packages+=("$@")
}

# Debian 12's plain Rust is too old; its "-web" packages are current.
if grep -qs '^12\.' /etc/debian_version; then
	rust=(rustc-web cargo-web) clippy=rust-web-clippy rustfmt=rustfmt-web
	# These are all that bindgen needs of libclang-dev, and a fifth of its size.
	libclang=(libclang1-14 libclang-common-14-dev)
else
	rust=(rustc cargo) clippy=rust-clippy rustfmt=rustfmt libclang=(libclang-dev)
fi

for purpose in "$@"; do
	case $purpose in
	build)
		need 'cargo --version' "${rust[@]}" ca-certificates
		need 'cc --version' gcc libc6-dev
		;;
	bindings)
		need 'echo "#include <stddef.h>" | bindgen /dev/stdin -- -x c' bindgen "${libclang[@]}"
		need 'cargo fmt --version' "$rustfmt"
		;;
	fuzz)
		need 'c++ --version' g++
		;;
	python)
		need 'python3 -c "import ensurepip"' python3-venv
		;;
	packages)
		need 'rpmbuild --version' rpm
		;;
	sandbox)
		need 'mmdebstrap --version' mmdebstrap
		need 'test -e /usr/share/keyrings/debian-archive-trixie-stable.gpg' debian-archive-keyring
		need 'mount --version' mount
		;;
	test)
		need 'cargo clippy --version' "$clippy"
		need 'cargo fmt --version' "$rustfmt"
		need 'shellcheck --version' shellcheck
		need 'dpkg-source --version' dpkg-dev
		need 'valgrind --version' valgrind
		need 'strace --version' strace
		need 'pkg-config --version' pkgconf
		need 'command -v mke2fs' e2fsprogs
		need 'qemu-system-x86_64 --version' qemu-system-x86
		;;
	esac
done
((${#packages[@]})) || exit 0

as_root=()
((EUID == 0)) || as_root=(sudo)
if command -v apt-get >/dev/null && "${as_root[@]}" true; then
	echo "Installing ${packages[*]}"
	# One broken source must not keep us from the others.
	"${as_root[@]}" apt-get update --quiet=2 || true
	"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
		apt-get install --quiet=2 --no-install-recommends "${packages[@]}" >/dev/null
else
	echo "Cannot install what Debian calls ${packages[*]}; going on without." >&2
fi
