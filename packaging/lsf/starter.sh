# shellcheck shell=sh
# Read by a job's shell, as JOB_STARTER. It sets the variables, or ends the job with the reason.
eval "$(/usr/local/bin/gpufence lsf variables </dev/null || echo exit 1)"
