#!/bin/sh
# Wraps rustc, and adds libFuzzer's coverage counters to the agent's own code. The dependencies keep
# their ordinary build. Their generic decoders are compiled into the agent, and so are covered too.
case "${CARGO_CRATE_NAME:-}" in
lb_userspace)
    # `--cfg fuzzing` drops the command line, so only what a target can reach is compiled. The rest
    # is then dead code, about which the lints would warn.
    exec "$@" --cfg fuzzing --cap-lints allow \
        -Copt-level=2 -Cdebug-assertions=on -Coverflow-checks=on \
        -Cpasses=sancov-module \
        -Cllvm-args=-sanitizer-coverage-level=4 \
        -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
        -Cllvm-args=-sanitizer-coverage-pc-table \
        -Cllvm-args=-sanitizer-coverage-trace-compares
    ;;
*) exec "$@" ;;
esac
