"""Records a forward pass and replays it without Python, as a CUDA graph does."""
