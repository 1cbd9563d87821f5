"""Rules that give each thing that a kernel computes one spelling. order.py has their order."""
