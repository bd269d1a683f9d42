"""Reads any published draft layout into one `DraftSpec`, and checks it against a target."""
