# Sourced by each recipe. TARGET and DRAFT in the environment replace a recipe's models.
set -euo pipefail

# serve DEVICE TARGET DRAFT K TENSOR_PARALLEL [FLAG...]: check the pair, then run vllm serve.
# With --dry-run among the flags, print the two commands instead.
serve() {
    local device=$1 target=${TARGET:-$2} draft=${DRAFT:-$3} tokens=$4 ranks=$5 dry_run='' flags=() flag
    shift 5
    for flag; do
        if [[ $flag == --dry-run ]]; then dry_run=1; else flags+=("$flag"); fi
    done
    if [[ -z $draft ]]; then
        echo "No draft is published for $target. Set DRAFT to yours." >&2
        exit 2
    fi

    local config check command
    config=$(python3 -c 'import json, sys
print(json.dumps({"method": "dflash", "model": sys.argv[1], "num_speculative_tokens": int(sys.argv[2])}))' "$draft" "$tokens")
    check=(dflash-plugin doctor --num-speculative-tokens "$tokens")
    if [[ $device == gpu && -z ${DFLASH_RECIPE_TEST:-} ]]; then check+=(--require-gpu); fi
    check+=(-- "$target" "$draft")
    command=(vllm serve "$target" --tensor-parallel-size "$ranks" --speculative-config "$config" "${flags[@]}")
    if [[ $dry_run ]]; then
        quoted "${check[@]}"
        quoted "${command[@]}"
    else
        "${check[@]}"
        exec "${command[@]}"
    fi
}

quoted() {
    python3 -c 'import shlex, sys; print(shlex.join(sys.argv[1:]))' "$@"
}
