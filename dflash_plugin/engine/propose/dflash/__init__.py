"""DFlash as a source of candidates."""
