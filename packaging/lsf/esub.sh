#!/bin/sh
# This file belongs to gpufence.
# LSF runs it for each bsub and bmod. Where gpufence is installed, it adds gres_gpu to a request for a type of unit.
# Elsewhere the job is submitted as it is.
program=/usr/local/bin/gpufence
[ ! -x "$program" ] || exec "$program" lsf esub
