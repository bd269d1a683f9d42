"""Trees on ordinary attention over a paged cache, beside the layer's own backend."""
