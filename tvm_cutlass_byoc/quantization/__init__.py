"""Dense layers in fp8: which can run so, and at what scales."""
