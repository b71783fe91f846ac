#!/bin/bash
# Usage: check-slurm-headers.sh SOURCE [HEADERS]
# Has the C compiler compare our slurm_abi.h with the source tree of Slurm in the folder SOURCE.
# The tree need not be configured, and is not changed. HEADERS replaces our folder c_headers.
set -euo pipefail
source=${1:-} headers=${2:-$(dirname "$0")/../c_headers}
if [[ ! -f $source/META ]]; then
	echo "\"$source\" is not the top folder of Slurm's source. Run: make check-slurm-headers SLURM_SOURCE=DIR" >&2
	exit 2
fi

# A symbol or constant that the comparison does not mention would pass unchecked. Those of ROCm SMI are not Slurm's.
declared=$(grep -oP '^typedef.*ADDRESS_OF\(\K\w+|^#define \K\w+(?= 0)|\w+(?= = )' "$headers/slurm_abi.h" |
	grep -vE '^(rsmi|ROCM)_')
for name in $declared; do
	if ! grep -qE "(SYMBOL\(|CONSTANT\(|our_)${name}[,)]" "$headers/compare_with_slurm.c"; then
		echo "compare_with_slurm.c does not compare $name." >&2
		exit 1
	fi
done

# Prints one part of Slurm's version number, such as Minor, without a leading zero.
version_part() {
	awk -v key="$1:" '$1 == key { print $2 + 0 }' "$source/META"
}
major=$(version_part Major) minor=$(version_part Minor) micro=$(version_part Micro)

# Slurm's ./configure takes minutes. These two files stand in for what it makes, with only the settings
# that the headers need. No layout that we compare depends on a setting.
generated=$(mktemp -d)
trap 'rm -r "$generated"' EXIT
mkdir "$generated/slurm"
sed "s/^#undef SLURM_VERSION_NUMBER/#define SLURM_VERSION_NUMBER $((major << 16 | minor << 8 | micro))/" \
	"$source/slurm/slurm_version.h.in" >"$generated/slurm/slurm_version.h"
printf '#define %s 1\n' _GNU_SOURCE USE_ALIAS >"$generated/config.h"

"${CC:-cc}" -std=gnu11 -fsyntax-only -w -I "$generated" -I "$source" "$headers/compare_with_slurm.c"
printf 'slurm_abi.h agrees with Slurm %d.%02d.%d\n' "$major" "$minor" "$micro"
