"""The choice of experts, and the sort of rows by expert."""
