#!/bin/sh
# Run the gate against $GATE_BASE or, without it, against the best base that this checkout has.
set -eu

has() { git rev-parse --verify --quiet "$1^{commit}" >/dev/null 2>&1; }

default_base() {
    for ref in origin/main origin/master main master; do
        if has "$ref"; then
            echo "$ref"
            return
        fi
    done
    if has HEAD && [ "$(git rev-parse --is-shallow-repository)" = false ]; then
        # No branch to start from: all that came after the first commit is the change.
        git rev-list --first-parent --max-parents=0 HEAD
    else
        # Nothing can stand in for the base, and the gate will say how to fetch it.
        echo origin/main
    fi
}

exec hyper-parallel gate --compare-branch="${GATE_BASE:-$(default_base)}"
