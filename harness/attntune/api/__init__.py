"""The public calls. Each gathers its arguments, and hands them to the runtime or PyTorch's glue."""
