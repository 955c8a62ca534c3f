"""What the adapters in emberkv.torch.torchrec are made with."""
