"""The CPU's attention backends, and native code for a model's other layers."""
