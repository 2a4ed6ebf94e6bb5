"""The dispatch table: its file format, and which config a problem gets."""
