"""A tree, a reduction and a tree: norms, softmax, sums, and trees with no reduction."""
