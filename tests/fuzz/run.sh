#!/bin/bash
# Usage: run.sh SECONDS [TARGET...]
# Fuzzes each of the named targets, or else all of them, for that long. It fails if any of them finds a fault.
set -euo pipefail
cd "$(dirname "$0")/../.."

seconds=${1:-}
if [[ ! $seconds =~ ^[1-9][0-9]*$ ]]; then
	echo "FUZZ_SECONDS must be a whole number above zero, not '$seconds'." >&2
	exit 2
fi
shift
mapfile -t known < <(ls tests/fuzz/seeds)
(($#)) || set -- "${known[@]}"
for target; do
	if [[ ! -d tests/fuzz/seeds/$target ]]; then
		echo "There is no fuzz target '$target'. The targets are: ${known[*]}" >&2
		exit 2
	fi
done

work=${CARGO_TARGET_DIR:-target}/fuzz
triple=$(rustc -vV | sed -n 's/^host: //p')
# These make the stable compiler report branches and comparisons to libFuzzer.
coverage=(-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-{level=4,inline-8bit-counters,pc-table,trace-compares})
# Naming the triple keeps those flags away from build scripts, which are not linked with libFuzzer.
RUSTFLAGS="${coverage[*]} -Clto=off" cargo build --locked --profile quick --target "$triple" --target-dir "$work" \
	--package fuzz --example fuzzer --features libfuzzer

status=0
for target; do
	mkdir -p "$work/corpus/$target" "$work/faults" "$work/logs"
	log=$work/logs/$target.log
	# libFuzzer adds new inputs only to the first folder, so the seeds stay as they are.
	if GPUFENCE_FUZZ_TARGET=$target "$work/$triple/quick/examples/fuzzer" -max_total_time="$seconds" -timeout=10 \
		-max_len=16384 -artifact_prefix="$work/faults/$target-" "$work/corpus/$target" "tests/fuzz/seeds/$target" &>"$log"; then
		echo "$target: $(tail -n 1 "$log")"
	else
		grep -v '^#[0-9]' "$log" | tail -n 80
		echo "$target: FAILED; the whole log is $log"
		status=1
	fi
done
exit $status
