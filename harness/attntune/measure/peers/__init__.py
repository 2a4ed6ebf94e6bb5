"""Other attention libraries, where they are installed. All need PyTorch."""
