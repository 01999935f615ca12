#!/bin/sh
# Launches nvcc, and keeps what ptxas says of registers and spills in FOLDER/SOURCE.txt for the tests.
folder=$1
shift
for word; do case $word in *.cu) report=$folder/$(basename "$word").txt ;; esac; done
mkdir -p "$folder"
"$@" -Xptxas=-v 2>"$report"
status=$?
grep -v -e '^ptxas info' -e 'bytes stack frame' "$report" >&2
exit $status
