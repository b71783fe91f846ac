#!/bin/sh
# This file belongs to gpufence.
# LSF runs it on every host that shares LSF_SERVERDIR. Where gpufence is installed, it becomes the elim that reports
# the host's units. Elsewhere its exit status tells LSF that it has nothing to report.
program=/usr/local/lib/gpufence/lsf/elim.gpufence
[ ! -x "$program" ] || exec "$program" "$@"
exit "${ELIM_ABORT_VALUE:-97}"
