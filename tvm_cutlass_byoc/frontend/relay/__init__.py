"""Saved Relay modules: `reader` parses the files, and `ops` maps each op to Relax."""
