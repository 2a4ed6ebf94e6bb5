"""`attention()`: from the tensors of any library to a kernel launch."""
