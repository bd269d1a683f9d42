# vLLM's official image, with the plugin. Its entry point and every package that it has stay as they are.
#   docker build --tag vllm-dflash .
ARG VLLM_VERSION=0.36.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

# The image overrides some of vLLM's own requirements, so those of the excluded packages are not read.
RUN --mount=type=bind,target=/src \
    work=$(mktemp -d) \
    && uv pip list --python python3 --format freeze > "$work/installed.txt" \
    && printf '%s\n' vllm torch triton flashinfer-python transformers > "$work/excluded.txt" \
    && uv pip install --system --python python3 --no-cache \
        --constraints "$work/installed.txt" --excludes "$work/excluded.txt" /src \
    && rm -r "$work"

# This fails beside a vLLM that the plugin is not tested with.
RUN DFLASH_PLUGIN_CPU=1 dflash-plugin doctor
