"""Gives the draft the noise with which the target is going to sample."""
