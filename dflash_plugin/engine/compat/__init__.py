"""The only code that patches vLLM, uses its private names, or asks for its version.

Every process imports these modules, so none imports vLLM's worker code at the top. The hook classes
are mixins for that reason.
"""
