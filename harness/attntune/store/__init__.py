"""Run folders: their records, writing them, and reading them into pandas."""
