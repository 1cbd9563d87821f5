"""What `compile_model` adds to the three steps: a signature, prepared weights and a folder."""
