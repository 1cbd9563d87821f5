raise ImportError("this process has no PyTorch")
