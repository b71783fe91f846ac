#!/bin/bash
# Usage: bindings.sh write|check
# Makes the Rust declarations from the headers in c_headers/. They are committed, so that building
# needs neither bindgen nor libclang. `check` fails if a committed file is not what its header gives.
set -euo pipefail
cd "$(dirname "$0")/.."
action=$1

# Prints the Rust declarations for header $1, which uses the type $2 from the C library.
# The allow-list is the header itself: nothing from the files that it includes is generated.
# C's types keep their names, such as c_char, so the output is the same on x86-64 and on Arm.
generate() {
	local header=$1 libc_type=$2
	echo "//! Made from $header by $installed. Do not edit: change the header and run \`make bindings\`."
	echo
	echo '#![allow(dead_code, non_camel_case_types, unused_imports)]'
	echo
	echo "use libc::$libc_type;"
	echo
	# Older versions of bindgen leave out the `unsafe` that Rust 2024 requires on an extern block.
	bindgen "$header" --allowlist-file "$header" --no-recursive-allowlist --ctypes-prefix libc \
		--no-layout-tests --no-doc-comments --no-prepend-enum-name --no-derive-copy --no-derive-debug \
		--disable-header-comment | sed 's/^extern "C" {/unsafe &/'
}

# Writes or checks the Rust file $1. The other arguments are those of `generate`.
process() {
	local file=$1 fresh
	shift
	if [[ $action == check ]] && ! grep -q "^//! Made from .* by $installed\. " "$file"; then
		echo "Not checking $file: it was made by $(grep -om1 'bindgen [0-9.]*[0-9]' "$file"), and here is $installed." >&2
		return
	fi
	fresh=$(generate "$@" | rustfmt --edition 2024)
	if [[ $action == write ]]; then
		echo "$fresh" >"$file"
	# Both sides pass through the same rustfmt, so its version does not matter.
	elif ! rustfmt --edition 2024 <"$file" | diff --unified - <(echo "$fresh"); then
		echo "$file does not match $1. Run \`make bindings\`." >&2
		exit 1
	fi
}

installed=$(bindgen --version 2>/dev/null) || installed="no bindgen"
process src/slurm/plugin/bindings.rs c_headers/slurm_abi.h size_t
process src/ffi/bindings.rs c_headers/gpufence.h pid_t
