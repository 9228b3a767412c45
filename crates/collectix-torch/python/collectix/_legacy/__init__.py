"""What only PyTorch 2.9 to 2.15 need."""
