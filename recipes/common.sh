# Sourced by each recipe. TARGET and DRAFT in the environment replace a recipe's models.
set -euo pipefail

# serve DEVICE TARGET DRAFT K TENSOR_PARALLEL [FLAG...]: check the pair, then run vllm serve.
# With an empty DRAFT it serves with lookup alone.
serve() {
    exec python3 "$(dirname "${BASH_SOURCE[0]}")/launch.py" \
        "$1" "${TARGET:-$2}" "${DRAFT:-$3}" "$4" --tensor-parallel-size "${@:5}"
}
