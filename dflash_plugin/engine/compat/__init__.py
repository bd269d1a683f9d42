"""All that the engine does to patch vLLM, use its private names, or ask for its version.

Every process imports these modules, so none imports vLLM's worker code at the top. The hook classes
are mixins for that reason.
"""
