"""Runs a model beside its peers. Needs a GPU and PyTorch."""
