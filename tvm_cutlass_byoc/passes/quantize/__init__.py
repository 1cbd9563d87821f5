"""Dense layers in 8 bits: which can run in fp8 and at what scales, and the steps round int8."""
