"""The inputs, context and candidates of a DFlash draft."""
