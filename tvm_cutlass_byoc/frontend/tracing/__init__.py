"""What the frontends share: run a model's nodes on symbolic tensors, then write Relax.

A table maps each op of a format to the functions in `elementwise`, `functions`, `layout`,
`indexing`, `layers` and `windows`. Those compute at once whatever depends only on constants and
shapes, and record the rest as `values.Tensor`s, which `to_relax` writes out.
"""
