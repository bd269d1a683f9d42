"""Makes the target's layers verify trees. Each kind of layer has one adapter."""
